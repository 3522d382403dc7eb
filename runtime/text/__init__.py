"""Between text and tokens: tokenizers, chat templates and the text of a reply."""
