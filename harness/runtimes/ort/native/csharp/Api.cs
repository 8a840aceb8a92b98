using System.Runtime.InteropServices;

namespace Harness;

internal sealed class OrtException(int code, string message) : Exception(message)
{
    public bool NotImplemented => code == 9; // ORT_NOT_IMPLEMENTED
}

/// <summary>
/// The C API of the library that HARNESS_ORT_LIBRARY names: what the NuGet package wraps. Every
/// argument that we pass is an integer or a pointer, and so fits a register. Whatever is made once
/// is never released, since the process measures one model and ends.
/// </summary>
internal static unsafe class Api
{
    private const uint OldestVersion = 16;
    private const uint PlacementVersion = 24;
    private static delegate* unmanaged<uint, nint*> getTable;
    private static nint* table;

    public static string Version { get; private set; } = "";
    public static nint Allocator { get; private set; }
    public static bool TellsPlacement => getTable(PlacementVersion) != null;

    public static void Load(string device)
    {
        string file = Environment.GetEnvironmentVariable("HARNESS_ORT_LIBRARY")
            ?? throw Failures.Unavailable("HARNESS_ORT_LIBRARY does not name ONNX Runtime's library");
        if (device == "directml") // Windows has an older DirectML, which would be found first
        {
            _ = NativeLibrary.TryLoad(Path.Join(Path.GetDirectoryName(file), "DirectML.dll"), out _);
        }
        nint* entry = ((delegate* unmanaged<nint*>)NativeLibrary.GetExport(Open(file), "OrtGetApiBase"))();
        getTable = (delegate* unmanaged<uint, nint*>)entry[0];
        Version = Text(((delegate* unmanaged<nint>)entry[1])());
        table = getTable(OldestVersion);
        if (table == null)
        {
            throw Failures.Unavailable($"the C# host needs ONNX Runtime 1.16 or later, not {Version}");
        }
        Allocator = Get(Function.GetAllocatorWithDefaultOptions);
    }

    public static nint Open(string file)
    {
        try
        {
            return NativeLibrary.Load(file);
        }
        catch (Exception error) when (error is DllNotFoundException or BadImageFormatException)
        {
            throw Failures.Unavailable(Failures.OneLine(error));
        }
    }

    /// <summary>
    /// Calls a function that returns a status. The caller clears the stack in every 64-bit
    /// convention, so arguments that the function does not take are harmless.
    /// </summary>
    public static void Call(
        Function function, nint a, nint b = 0, nint c = 0, nint d = 0,
        nint e = 0, nint f = 0, nint g = 0, nint h = 0)
    {
        var pointer =
            (delegate* unmanaged<nint, nint, nint, nint, nint, nint, nint, nint, nint>)table[(int)function];
        nint status = pointer(a, b, c, d, e, f, g, h);
        if (status != 0)
        {
            throw ToException(status);
        }
    }

    /// <summary>Calls a function whose last parameter receives its result.</summary>
    public static nint Get(Function function, params nint[] arguments)
    {
        nint result = 0;
        nint[] all = [.. arguments, (nint)(&result), 0, 0, 0, 0, 0, 0, 0];
        Call(function, all[0], all[1], all[2], all[3], all[4], all[5], all[6], all[7]);
        return result;
    }

    /// <summary>Calls a function whose last two parameters receive an array and its length.</summary>
    public static nint[] GetList(Function function, params nint[] arguments)
    {
        nint* items = null;
        nint count = Get(function, [.. arguments, (nint)(&items)]);
        return new Span<nint>(items, (int)count).ToArray();
    }

    /// <summary>Calls a function that cannot fail.</summary>
    public static nint Invoke(Function function, nint argument) =>
        ((delegate* unmanaged<nint, nint>)table[(int)function])(argument);

    public static string Text(nint utf8) => Marshal.PtrToStringUTF8(utf8) ?? "";

    public static nint Utf8(string text) => Marshal.StringToCoTaskMemUTF8(text);

    public static nint FilePath(string path) =>
        OperatingSystem.IsWindows() ? Marshal.StringToCoTaskMemUni(path) : Utf8(path);

    /// <summary>A copy in native memory.</summary>
    public static nint NativeArray<T>(IEnumerable<T> items) where T : unmanaged
    {
        T[] array = [.. items];
        void* memory = NativeMemory.Alloc((nuint)array.Length, (nuint)sizeof(T));
        array.CopyTo(new Span<T>(memory, array.Length));
        return (nint)memory;
    }

    /// <summary>Describes a device's ordinary memory: OrtDeviceAllocator and OrtMemTypeDefault.</summary>
    public static nint Memory(string name = "Cpu", int index = 0) =>
        Get(Function.CreateMemoryInfo, Utf8(name), 0, index, 0);

    private static OrtException ToException(nint status)
    {
        var error = new OrtException(
            (int)Invoke(Function.GetErrorCode, status), Text(Invoke(Function.GetErrorMessage, status)));
        Invoke(Function.ReleaseStatus, status);
        return error;
    }
}
