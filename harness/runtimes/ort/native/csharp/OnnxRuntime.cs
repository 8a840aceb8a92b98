using System.Globalization;
using System.Runtime.InteropServices;
using System.Text.Json;
using static Harness.Api;

namespace Harness;

/// <summary>ONNX Runtime on the CPU, CUDA, DirectML and WebGPU.</summary>
internal sealed class OnnxRuntime(Job job)
{
    private const string CpuProvider = "CPUExecutionProvider";
    private const int LogWarnings = 2;

    // The C API's own words for what the settings name as Python does.
    private static readonly Dictionary<string, int> Levels = new()
    {
        ["ORT_DISABLE_ALL"] = 0,
        ["ORT_ENABLE_BASIC"] = 1,
        ["ORT_ENABLE_EXTENDED"] = 2,
        ["ORT_ENABLE_ALL"] = 99,
    };

    private static readonly Dictionary<string, (string Device, string ShortName, string Memory)> Providers = new()
    {
        [CpuProvider] = ("cpu", "CPU", "Cpu"),
        ["CUDAExecutionProvider"] = ("cuda", "CUDA", "Cuda"),
        ["DmlExecutionProvider"] = ("directml", "DML", "DML"),
        ["WebGpuExecutionProvider"] = ("webgpu", "WebGPU", "WebGPU_Buffer"),
    };

    private readonly string name = job.Settings.GetProperty("providers")[0].GetProperty("name").ToString();
    private readonly Dictionary<string, string> providerOptions = job.Settings.GetProperty("providers")[0]
        .GetProperty("options").EnumerateObject().ToDictionary(pair => pair.Name, pair => pair.Value.ToString());

    private readonly List<(string Provider, string Operator)> placement = [];
    private nint environment;
    private nint session;
    private nint[] outputNames = [];

    /// <summary>Steps done inside another call: "prepare" in load, "io" in execute.</summary>
    public string[] Combined => job.InferenceOnly ? ["prepare"] : ["prepare", "io"];

    private string Device => Providers[name].Device;
    private bool OnCpu => name == CpuProvider;
    private int BindingDeviceId => job.Settings.GetProperty("binding").GetProperty("device_id").GetInt32();

    public void Import()
    {
        Api.Load(Device);
        environment = Get(Function.CreateEnv, LogWarnings, Utf8("harness"));
        Call(Function.DisableTelemetryEvents, environment); // Windows builds ignore the variable
    }

    public void Load()
    {
        session = Get(Function.CreateSession, environment, FilePath(job.Model), SessionOptions());
        if (!OnCpu && TellsPlacement)
        {
            CheckPlacement();
        }
    }

    public void Prepare()
    {
        outputNames = new nint[Get(Function.SessionGetOutputCount, session)];
        for (int i = 0; i < Get(Function.SessionGetInputCount, session); i++)
        {
            CheckBinding(Get(Function.SessionGetInputTypeInfo, session, i));
        }
        for (int i = 0; i < outputNames.Length; i++)
        {
            CheckBinding(Get(Function.SessionGetOutputTypeInfo, session, i));
            outputNames[i] = Get(Function.SessionGetOutputName, session, i, Allocator);
        }
    }

    public Request CreateRequest(Tensor[][] groups) => job.InferenceOnly
        ? new BoundRequest(
            session, outputNames, groups, Memory(Providers[name].Memory, BindingDeviceId), OnCpu)
        : new PlainRequest(session, outputNames, groups);

    /// <summary>What was really used. Null where the runtime will not say.</summary>
    public object Actual()
    {
        // It tells neither its threads nor its device, but a provider starts on the given one or fails.
        string index = providerOptions.GetValueOrDefault("device_id", "0");
        CudaGpu? gpu = Device == "cuda" ? CudaGpu.Describe(int.Parse(index, CultureInfo.InvariantCulture)) : null;
        bool hasTf32 = gpu is { HasTf32: true };
        return new
        {
            device = OnCpu ? "cpu" : $"{Device}:{index}",
            // ONNX Runtime computes in the file's types, except where a provider does otherwise.
            precision = job.ModelPrecision switch
            {
                "fp32" or "int8" when hasTf32 && providerOptions.GetValueOrDefault("use_tf32") != "0" => "tf32",
                "int8" when gpu is not null => "fp32", // CUDA runs each operator in floats
                "fp16" or "bf16" when OnCpu =>
                    RuntimeInformation.ProcessArchitecture == Architecture.Arm64 ? null : "fp32",
                var stored => stored,
            },
            threads = (int?)null,
            device_name = gpu?.Name,
            default_precision = hasTf32 ? "tf32" : null,
            cpu_operators = placement
                .Where(node => node.Provider == CpuProvider)
                .GroupBy(node => node.Operator)
                .ToDictionary(same => same.Key, same => same.Count()),
            host = "csharp",
            version = Api.Version,
        };
    }

    private void CheckBinding(nint typeInfo)
    {
        if (job.InferenceOnly && !Values.CanBind(typeInfo))
        {
            throw Failures.Unsupported("ONNX Runtime cannot bind strings, sequences or maps", "use `mode: full`");
        }
    }

    private void CheckPlacement()
    {
        foreach (nint part in GetList(Function.Session_GetEpGraphAssignmentInfo, session))
        {
            string owner = Text(Get(Function.EpAssignedSubgraph_GetEpName, part));
            foreach (nint node in GetList(Function.EpAssignedSubgraph_GetNodes, part))
            {
                placement.Add((owner, Text(Get(Function.EpAssignedNode_GetOperatorType, node))));
            }
        }
        if (placement.Count > 0 && !placement.Exists(node => node.Provider == name))
        {
            string types = string.Join(' ', placement.Select(node => node.Operator).Distinct().Order());
            throw Failures.Unsupported(
                $"{name} reports none of this model's operators; on the CPU are {types}");
        }
    }

    private nint SessionOptions()
    {
        nint options = Get(Function.CreateSessionOptions);
        JsonElement settings = job.Settings;
        int level = Levels[settings.GetProperty("graph_optimization_level").ToString()];
        Call(Function.SetSessionGraphOptimizationLevel, options, level);
        Call(Function.SetIntraOpNumThreads, options, settings.GetProperty("intra_op_num_threads").GetInt32());
        if (!settings.GetProperty("enable_mem_pattern").GetBoolean())
        {
            Call(Function.DisableMemPattern, options);
        }
        foreach (JsonProperty entry in settings.GetProperty("session_config").EnumerateObject())
        {
            Call(Function.AddSessionConfigEntry, options, Utf8(entry.Name), Utf8(entry.Value.ToString()));
        }
        foreach (JsonProperty dim in job.Dims)
        {
            Call(Function.AddFreeDimensionOverrideByName, options, Utf8(dim.Name), (nint)dim.Value.GetInt64());
        }
        if (!OnCpu)
        {
            AddProvider(options, providerOptions);
        }
        return options;
    }

    /// <summary>Unlike Python's, this API reports a provider that cannot start instead of using the CPU.</summary>
    private void AddProvider(nint options, Dictionary<string, string> settings)
    {
        nint keys = NativeArray(settings.Keys.Select(Utf8)), values = NativeArray(settings.Values.Select(Utf8));
        try
        {
            if (Device == "cuda")
            {
                nint cuda = Get(Function.CreateCUDAProviderOptions);
                Call(Function.UpdateCUDAProviderOptions, cuda, keys, values, settings.Count);
                Call(Function.SessionOptionsAppendExecutionProvider_CUDA_V2, options, cuda);
            }
            else
            {
                nint shortName = Utf8(Providers[name].ShortName);
                Call(Function.SessionOptionsAppendExecutionProvider, options, shortName, keys, values, settings.Count);
            }
        }
        catch (OrtException error)
        {
            throw Failures.Unavailable($"{name} did not start: {Failures.OneLine(error)}");
        }
    }
}
