using System.Runtime.InteropServices;
using System.Text;
using static Harness.Api;

namespace Harness;

/// <summary>Between the protocol's tensors and ONNX Runtime's values.</summary>
internal static unsafe class Values
{
    private const int TensorKind = 1, SequenceKind = 2, MapKind = 3; // ONNXType

    // In ONNX's numbering.
    private static readonly (string Dtype, int Size)[] ElementTypes =
    [
        ("undefined", 0), ("float32", 4), ("uint8", 1), ("int8", 1), ("uint16", 2), ("int16", 2),
        ("int32", 4), ("int64", 8), ("string", 0), ("bool", 1), ("float16", 2), ("float64", 8),
        ("uint32", 4), ("uint64", 8), ("complex64", 8), ("complex128", 16), ("bfloat16", 2),
    ];

    /// <summary>Shares the tensor's memory, unless it holds strings.</summary>
    public static nint From(Tensor tensor)
    {
        int type = Array.FindIndex(ElementTypes, element => element.Dtype == tensor.Dtype);
        if (type < 0)
        {
            throw Failures.Unsupported($"the C# host cannot feed {tensor.Dtype} to input {tensor.Name}");
        }
        nint shape = NativeArray(tensor.Shape), rank = tensor.Shape.Length;
        if (tensor.Bytes.Length > 0)
        {
            nint data = Marshal.UnsafeAddrOfPinnedArrayElement(tensor.Bytes, 0);
            return Get(
                Function.CreateTensorWithDataAsOrtValue, Memory(), data, tensor.Bytes.Length, shape, rank, type);
        }
        nint value = Get(Function.CreateTensorAsOrtValue, Allocator, shape, rank, type);
        for (int i = 0; i < tensor.Strings.Length; i++)
        {
            Call(Function.FillStringTensorElement, value, Utf8(tensor.Strings[i]), i);
        }
        return value;
    }

    public static bool CanBind(nint typeInfo) =>
        Get(Function.GetOnnxTypeFromTypeInfo, typeInfo) == TensorKind
        && ElementType(Get(Function.CastTypeInfoToTensorInfo, typeInfo)).Dtype != "string";

    /// <summary>A copy of each tensor in the value, which may be a sequence or a list of maps.</summary>
    public static IEnumerable<Tensor> Flatten(string name, nint value)
    {
        if (value == 0 || Get(Function.HasValue, value) == 0)
        {
            return []; // an empty optional
        }
        nint kind = Get(Function.GetValueType, value);
        if (kind == TensorKind)
        {
            return [Copy(name, value)];
        }
        if (kind != SequenceKind)
        {
            throw Failures.Unsupported($"the C# host cannot read output {name}: not a tensor or a sequence");
        }
        int count = (int)Get(Function.GetValueCount, value);
        nint[] items = [.. Enumerable.Range(0, count).Select(index => Item(value, index))];
        return count > 0 && Get(Function.GetValueType, items[0]) == MapKind
            ? [MapsAsRows(name, items)]
            : items.SelectMany((item, index) => Flatten($"{name}.{index}", item));
    }

    /// <summary>A classifier's list of {label: score} becomes one tensor of scores.</summary>
    private static Tensor MapsAsRows(string name, nint[] maps)
    {
        const int Scores = 1; // item 0 of a map is its labels, in order
        Tensor[] rows = Array.ConvertAll(maps, map => Copy(name, Item(map, Scores)));
        return rows[0] with
        {
            Shape = [rows.Length, .. rows[0].Shape],
            Bytes = [.. rows.SelectMany(row => row.Bytes)],
        };
    }

    private static nint Item(nint container, int index) => Get(Function.GetValue, container, index, Allocator);

    private static (string Dtype, int Size) ElementType(nint info)
    {
        nint number = Get(Function.GetTensorElementType, info);
        return number < ElementTypes.Length ? ElementTypes[number] : ($"ONNX element type {number}", -1);
    }

    private static Tensor Copy(string name, nint value)
    {
        nint info = Get(Function.GetTensorTypeAndShape, value);
        (string dtype, int size) = ElementType(info);
        if (size < 0)
        {
            throw Failures.Unsupported($"the C# host cannot read output {name}, of {dtype}");
        }
        var tensor = new Tensor(name, dtype, new long[Get(Function.GetDimensionsCount, info)]);
        fixed (long* sizes = tensor.Shape)
        {
            Call(Function.GetDimensions, info, (nint)sizes, tensor.Shape.Length);
        }
        long count = tensor.Shape.Aggregate(1L, (product, axis) => product * axis);
        if (dtype == "string")
        {
            return tensor with { Strings = [.. Enumerable.Range(0, (int)count).Select(i => StringAt(value, i))] };
        }
        void* data = (void*)Get(Function.GetTensorMutableData, value);
        return tensor with { Bytes = new Span<byte>(data, tensor.ArrayLength(count * size)).ToArray() };
    }

    private static string StringAt(nint value, int index)
    {
        var bytes = new byte[Get(Function.GetStringTensorElementLength, value, index)];
        fixed (byte* buffer = bytes)
        {
            Call(Function.GetStringTensorElement, value, bytes.Length, index, (nint)buffer);
        }
        return Encoding.UTF8.GetString(bytes);
    }
}
