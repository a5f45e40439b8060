"""GGUF files, shown as the files of the Hub would show the same model."""
