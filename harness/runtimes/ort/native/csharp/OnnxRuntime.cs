using System.Runtime.InteropServices;
using System.Text.Json;
using static Harness.Api;

namespace Harness;

/// <summary>ONNX Runtime on the CPU, CUDA, DirectML and WebGPU.</summary>
internal sealed class OnnxRuntime(Job job)
{
    private const string CpuProvider = "CPUExecutionProvider";
    private const int LogWarnings = 2, Sequential = 0;

    private readonly (string Name, string ShortName, string Memory) provider = job.Device switch
    {
        "cpu" => (CpuProvider, "CPU", "Cpu"),
        "cuda" => ("CUDAExecutionProvider", "CUDA", "Cuda"),
        "directml" => ("DmlExecutionProvider", "DML", "DML"),
        "webgpu" => ("WebGpuExecutionProvider", "WebGPU", "WebGPU_Buffer"),
        _ => throw Failures.Unsupported(
            $"the C# host does not run ONNX Runtime on {job.Device}", "use `host: python`"),
    };

    private readonly List<(string Provider, string Operator)> placement = [];
    private nint environment;
    private nint session;
    private nint[] outputNames = [];

    /// <summary>Steps done inside another call: "prepare" in load, "io" in execute.</summary>
    public string[] Combined => job.InferenceOnly ? ["prepare"] : ["prepare", "io"];

    private bool OnCpu => job.Device == "cpu";
    private bool AllowsTf32 => job.Precision is "auto" or "tf32";

    public void Import()
    {
        Api.Load(job.Device);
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
        if (job.Device is "directml" or "webgpu" && job.Concurrency > 1)
        {
            throw Failures.Unsupported($"{provider.Name} runs one request at a time in a session");
        }
        if (job.Device == "webgpu" && job.InferenceOnly) // SynchronizeBoundOutputs does not wait
        {
            throw Failures.Unsupported(
                "the C# host cannot wait for WebGPU in `mode: inference_only`", "use `mode: full` or `host: python`");
        }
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
            session, outputNames, groups, Memory(provider.Memory, job.Device == "cuda" ? job.Index : 0), OnCpu)
        : new PlainRequest(session, outputNames, groups);

    /// <summary>What was really used. Null where the runtime will not say.</summary>
    public object Actual()
    {
        CudaGpu? gpu = job.Device == "cuda" ? CudaGpu.Describe(job.Index) : null;
        bool hasTf32 = gpu is { HasTf32: true };
        return new
        {
            device = OnCpu ? "cpu" : $"{job.Device}:{job.Index}",
            // ONNX Runtime computes in the file's types, except where a provider does otherwise.
            precision = job.ModelPrecision switch
            {
                "fp32" when hasTf32 && AllowsTf32 => "tf32",
                "fp16" or "bf16" when OnCpu =>
                    RuntimeInformation.ProcessArchitecture == Architecture.Arm64 ? null : "fp32",
                var stored => stored,
            },
            threads = job.Threads,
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
        if (placement.Count > 0 && !placement.Exists(node => node.Provider == provider.Name))
        {
            string types = string.Join(' ', placement.Select(node => node.Operator).Distinct().Order());
            throw Failures.Unsupported(
                $"{provider.Name} reports none of this model's operators; on the CPU are {types}");
        }
    }

    private nint SessionOptions()
    {
        nint options = Get(Function.CreateSessionOptions);
        Call(Function.SetIntraOpNumThreads, options, job.Threads ?? 0);
        foreach (JsonProperty dim in job.Dims)
        {
            Call(Function.AddFreeDimensionOverrideByName, options, Utf8(dim.Name), (nint)dim.Value.GetInt64());
        }
        Dictionary<string, string> forProvider = [];
        foreach (JsonProperty option in job.Options)
        {
            switch (option.Name)
            {
                case "optimization_level":
                    Call(Function.SetSessionGraphOptimizationLevel, options, Level(option.Value.ToString()));
                    break;
                case var key when key.Split('.')[0] is "session" or "optimization" or "mlas":
                    Call(Function.AddSessionConfigEntry, options, Utf8(key), Utf8(Setting(option.Value)));
                    break;
                case "enable_cuda_graph" or "enable_graph_capture" or "enableGraphCapture"
                    when Job.IsTruthy(option.Value):
                    throw Failures.Unsupported(
                        $"the C# host cannot read the outputs of {option.Name}", "use `host: python`");
                case var key when OnCpu:
                    throw Failures.Unsupported($"the C# host has no ort-cpu option {key}");
                default: // DirectML alone wants its Booleans as words
                    forProvider[option.Name] =
                        job.Device == "directml" ? option.Value.ToString() : Setting(option.Value);
                    break;
            }
        }
        if (!OnCpu)
        {
            AddProvider(options, forProvider);
        }
        return options;
    }

    /// <summary>Unlike Python's, this API reports a provider that cannot start instead of using the CPU.</summary>
    private void AddProvider(nint options, Dictionary<string, string> settings)
    {
        Call(Function.AddSessionConfigEntry, options, Utf8("session.record_ep_graph_assignment_info"), Utf8("1"));
        if (job.Device == "cuda")
        {
            settings["device_id"] = $"{job.Index}";
            settings["use_tf32"] = AllowsTf32 ? "1" : "0";
        }
        else if (job.Device == "directml")
        {
            settings["device_id"] = $"{job.Index}";
            Call(Function.DisableMemPattern, options);
            Call(Function.SetSessionExecutionMode, options, Sequential);
        }
        nint keys = NativeArray(settings.Keys.Select(Utf8)), values = NativeArray(settings.Values.Select(Utf8));
        try
        {
            if (job.Device == "cuda")
            {
                nint cuda = Get(Function.CreateCUDAProviderOptions);
                Call(Function.UpdateCUDAProviderOptions, cuda, keys, values, settings.Count);
                Call(Function.SessionOptionsAppendExecutionProvider_CUDA_V2, options, cuda);
            }
            else
            {
                nint name = Utf8(provider.ShortName);
                Call(Function.SessionOptionsAppendExecutionProvider, options, name, keys, values, settings.Count);
            }
        }
        catch (OrtException error)
        {
            throw Failures.Unavailable($"{provider.Name} did not start: {Failures.OneLine(error)}");
        }
    }

    private static string Setting(JsonElement value) => value.ValueKind switch
    {
        JsonValueKind.True => "1",
        JsonValueKind.False => "0",
        _ => value.ToString(),
    };

    private static int Level(string name) => name switch
    {
        "disable" => 0,
        "basic" => 1,
        "extended" => 2,
        "all" => 99,
        _ => throw Failures.Unsupported($"the C# host has no optimization_level {name}"),
    };
}
