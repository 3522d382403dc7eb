// The part of onnxruntime-genai's C API that Chat.cs calls.
using System.Runtime.InteropServices;

static unsafe partial class Genai
{
    const string Library = "onnxruntime-genai";

    public static void Check(nint error)
    {
        if (error == 0) return;
        Console.Error.WriteLine($"error: {Marshal.PtrToStringUTF8(OgaResultGetError(error))}");
        Environment.Exit(2);
    }

    public static ReadOnlySpan<int> EncodedTokens(nint sequences) =>
        new(OgaSequencesGetSequenceData(sequences, 0), (int)OgaSequencesGetSequenceCount(sequences, 0));

    public static ReadOnlySpan<int> HeldTokens(nint generator) =>
        new(OgaGenerator_GetSequenceData(generator, 0), (int)OgaGenerator_GetSequenceCount(generator, 0));

    [LibraryImport(Library)] public static partial nint OgaResultGetError(nint error);
    [LibraryImport(Library, StringMarshalling = StringMarshalling.Utf8)]
    public static partial nint OgaCreateModel(string folder, out nint model);
    [LibraryImport(Library)] public static partial nint OgaCreateTokenizer(nint model, out nint tokenizer);
    [LibraryImport(Library)] public static partial nint OgaCreateTokenizerStream(nint tokenizer, out nint stream);
    [LibraryImport(Library)] public static partial nint OgaCreateSequences(out nint sequences);
    [LibraryImport(Library)] public static partial nint OgaCreateGeneratorParams(nint model, out nint parameters);
    [LibraryImport(Library)] public static partial nint OgaCreateGenerator(nint model, nint parameters, out nint generator);
    [LibraryImport(Library, StringMarshalling = StringMarshalling.Utf8)]
    public static partial nint OgaUpdateTokenizerOptions(nint tokenizer, string[] keys, string[] values, nint count);
    [LibraryImport(Library, StringMarshalling = StringMarshalling.Utf8)]
    public static partial nint OgaTokenizerApplyChatTemplate(nint tokenizer, string? template, string messages, string? tools,
        [MarshalAs(UnmanagedType.U1)] bool addGenerationPrompt, out nint text);
    [LibraryImport(Library)] public static partial nint OgaTokenizerEncode(nint tokenizer, nint text, nint sequences);
    [LibraryImport(Library)] public static partial nint OgaTokenizerStreamDecode(nint stream, int token, out nint text);
    [LibraryImport(Library)] public static partial nint OgaSequencesGetSequenceCount(nint sequences, nint index);
    [LibraryImport(Library)] public static partial int* OgaSequencesGetSequenceData(nint sequences, nint index);
    [LibraryImport(Library, StringMarshalling = StringMarshalling.Utf8)]
    public static partial nint OgaGeneratorParamsSetSearchBool(nint parameters, string name, [MarshalAs(UnmanagedType.U1)] bool value);
    [LibraryImport(Library)] public static partial nint OgaGenerator_AppendTokens(nint generator, ReadOnlySpan<int> tokens, nint count);
    [LibraryImport(Library)] public static partial nint OgaGenerator_GenerateNextToken(nint generator);
    [LibraryImport(Library)] public static partial nint OgaGenerator_GetLogits(nint generator, out nint tensor);
    [LibraryImport(Library)] public static partial nint OgaGenerator_RewindTo(nint generator, nint length);
    [LibraryImport(Library)] public static partial nint OgaGenerator_GetSequenceCount(nint generator, nint index);
    [LibraryImport(Library)] public static partial int* OgaGenerator_GetSequenceData(nint generator, nint index);
    [LibraryImport(Library)] public static partial void OgaDestroyString(nint text);
    [LibraryImport(Library)] public static partial void OgaDestroyTensor(nint tensor);
    [LibraryImport(Library)] public static partial void OgaDestroySequences(nint sequences);
    [LibraryImport(Library)] public static partial void OgaDestroyTokenizerStream(nint stream);
    [LibraryImport(Library)] public static partial void OgaDestroyGenerator(nint generator);
    [LibraryImport(Library)] public static partial void OgaDestroyGeneratorParams(nint parameters);
    [LibraryImport(Library)] public static partial void OgaDestroyTokenizer(nint tokenizer);
    [LibraryImport(Library)] public static partial void OgaDestroyModel(nint model);
    [LibraryImport(Library)] public static partial void OgaShutdown();
}
