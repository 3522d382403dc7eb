// Chats with a model that `ssmrt export --format genai` wrote. Each line of input is a message.
//
//   dotnet run -- FOLDER [MAX_TOKENS]
//
// docs/genai.md says how to find the libraries.
using System.Runtime.InteropServices;
using System.Text;
using System.Text.Json;
using static Genai;

// A model without a chat template continues the text of all the messages.
const string PlainText = "{% for m in messages %}{{ m.content }}{% endfor %}";

int maxTokens = 256;
if (args.Length < 1 || args.Length > 1 && !int.TryParse(args[1], out maxTokens) || maxTokens < 1)
{
    Console.Error.WriteLine("usage: chat FOLDER [MAX_TOKENS]");
    return 2;
}
Console.InputEncoding = Console.OutputEncoding = new UTF8Encoding();
Check(OgaCreateModel(args[0], out nint model));
Check(OgaCreateTokenizer(model, out nint tokenizer));
Check(OgaCreateGeneratorParams(model, out nint parameters));
Check(OgaGeneratorParamsSetSearchBool(parameters, "do_sample", false));
Check(OgaCreateGenerator(model, parameters, out nint generator));
string? template = File.Exists($"{args[0]}/genai_tokenizer/chat_template.jinja") ? null : PlainText;
if (template != null) Check(OgaUpdateTokenizerOptions(tokenizer, ["add_special_tokens"], ["true"], 1));

var messages = new List<object>();
while (Console.ReadLine() is string line)
{
    if (line == "") continue;
    messages.Add(new { role = "user", content = line });
    Prefill(JsonSerializer.Serialize(messages));
    messages.Add(new { role = "assistant", content = Reply() });
}

OgaDestroyGenerator(generator);
OgaDestroyGeneratorParams(parameters);
OgaDestroyTokenizer(tokenizer);
OgaDestroyModel(model);
OgaShutdown();
return 0;

// The generator keeps its state, and reads only the new tokens, if the chat still starts with the
// tokens that it has. A template may have rewritten them, for example to drop earlier reasoning.
void Prefill(string json)
{
    Check(OgaTokenizerApplyChatTemplate(tokenizer, template, json, null, true, out nint text));
    Check(OgaCreateSequences(out nint encoded));
    Check(OgaTokenizerEncode(tokenizer, text, encoded));
    ReadOnlySpan<int> tokens = EncodedTokens(encoded), held = HeldTokens(generator);
    if (held.Length < tokens.Length && tokens.StartsWith(held)) tokens = tokens[held.Length..];
    else Check(OgaGenerator_RewindTo(generator, 0));
    Check(OgaGenerator_AppendTokens(generator, tokens, tokens.Length));
    OgaDestroySequences(encoded);
    OgaDestroyString(text);
}

string Reply()
{
    Check(OgaCreateTokenizerStream(tokenizer, out nint stream));
    var content = new StringBuilder();
    for (int left = maxTokens; left > 0; left--)
    {
        int length = HeldTokens(generator).Length;
        Check(OgaGenerator_GenerateNextToken(generator));
        if (HeldTokens(generator).Length == length) break; // an end token is not kept
        Check(OgaTokenizerStreamDecode(stream, HeldTokens(generator)[length], out nint piece));
        string? text = Marshal.PtrToStringUTF8(piece);
        Console.Write(text);
        content.Append(text);
        if (left > 1) continue;
        // The model must read this token before any more are appended.
        Check(OgaGenerator_GetLogits(generator, out nint logits));
        OgaDestroyTensor(logits);
    }
    Console.WriteLine();
    OgaDestroyTokenizerStream(stream);
    return content.ToString();
}
