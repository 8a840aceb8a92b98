using System.Runtime.InteropServices;
using System.Text.Json;

namespace Harness;

/// <summary>On disk: raw little-endian numbers in row-major order, or a JSON list of strings.</summary>
internal sealed record Tensor(string Name, string Dtype, long[] Shape)
{
    public byte[] Bytes { get; init; } = [];
    public string[] Strings { get; init; } = [];

    public static Tensor Read(JsonElement description)
    {
        string file = description.GetProperty("file").ToString();
        var tensor = new Tensor(
            description.GetProperty("name").ToString(),
            description.GetProperty("dtype").ToString(),
            [.. description.GetProperty("shape").EnumerateArray().Select(size => size.GetInt64())]);
        if (tensor.Dtype == "string")
        {
            return tensor with { Strings = JsonSerializer.Deserialize<string[]>(File.ReadAllText(file))! };
        }
        using FileStream stream = File.OpenRead(file);
        // Pinned, because the runtime keeps its address.
        byte[] bytes = GC.AllocateArray<byte>(tensor.ArrayLength(stream.Length), pinned: true);
        stream.ReadExactly(bytes);
        return tensor with { Bytes = bytes };
    }

    /// <summary>Returns the description, whose file is relative to the folder it lies in.</summary>
    public object Write(string file)
    {
        if (Dtype == "bfloat16") // NumPy has no such type; it is the upper half of a float32
        {
            int[] wide = [.. MemoryMarshal.Cast<byte, ushort>(Bytes).ToArray().Select(bits => bits << 16)];
            byte[] bytes = MemoryMarshal.AsBytes<int>(wide.AsSpan()).ToArray();
            return (this with { Dtype = "float32", Bytes = bytes }).Write(file);
        }
        File.WriteAllBytes(file, Dtype == "string" ? JsonSerializer.SerializeToUtf8Bytes(Strings) : Bytes);
        return new { name = Name, dtype = Dtype, shape = Shape, file = Path.GetFileName(file) };
    }

    public int ArrayLength(long bytes) => bytes <= Array.MaxLength
        ? (int)bytes
        : throw Failures.Unsupported($"the C# host cannot hold {Name}, which is larger than 2 GB");
}
