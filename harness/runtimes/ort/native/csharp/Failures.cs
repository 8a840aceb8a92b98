using System.Text.RegularExpressions;

namespace Harness;

/// <summary>A cause that we understand, in words meant for the user.</summary>
internal sealed class RefusalException(string status, string reason, string? remedy = null)
    : Exception(reason)
{
    public string Status => status;
    public string? Remedy => remedy;
}

/// <summary>Turns an exception into a status and a one-line reason.</summary>
internal static class Failures
{
    private const int LongestReason = 400;
    private const string OutOfMemory =
        "out of memory|can't allocate memory|cannot allocate memory|failed to allocate"
        + "|bad_alloc|bad allocation|not enough memory|E_OUTOFMEMORY|ALLOC_FAILED";
    private const string SourceLocation =
        @"\S+\.(?:cc|h|cpp|cu):\d+ .*?\)(?: const)? (?=\[with|[A-Za-z(])(?:\[with .*?\] )?";
    private const string BeyondTheRuntime =
        "is not a registered function/op|No Op registered|Unsupported model IR version"
        + @"|Current official support for domain|Type Error: Type 'tensor\(b?float16\)'";

    public static RefusalException Unavailable(string reason, string? remedy = null) =>
        new("unavailable", reason, remedy);

    public static RefusalException Unsupported(string reason, string? remedy = null) =>
        new("unsupported", reason, remedy);

    public static RefusalException Describe(Exception error) => error switch
    {
        RefusalException refusal => refusal,
        _ when error is OutOfMemoryException
            || Regex.IsMatch(error.Message, OutOfMemory, RegexOptions.IgnoreCase) =>
            new("out_of_memory", OneLine(error)),
        OrtException ort when ort.NotImplemented || Regex.IsMatch(ort.Message, BeyondTheRuntime) =>
            Unsupported(OneLine(error)),
        _ => new("failed", OneLine(error)),
    };

    public static string OneLine(Exception error)
    {
        string bare = Regex.Replace(error.Message, SourceLocation, "");
        string text = Regex.Replace(bare, @"\s+", " ").Trim();
        const int Half = LongestReason / 2; // the cause is as often last as first
        return text.Length <= LongestReason ? text : $"{text[..Half]} ... {text[^Half..]}";
    }
}
