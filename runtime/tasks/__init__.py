"""From text, images and audio to vectors, labels and text."""
