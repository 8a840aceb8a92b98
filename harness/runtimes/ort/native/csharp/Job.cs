using System.Text.Json;

namespace Harness;

/// <summary>job.json: everything that a worker is told. See docs/architecture.md.</summary>
internal sealed class Job
{
    private static readonly string[] Known =
    [
        "task", "runtime", "package", "backend", "mount", "settings", "scenario", "mode", "runs",
        "model", "groups",
    ];

    private readonly JsonElement fields;

    /// <summary>Refuses a task, runtime, scenario, mode or field that it does not know.</summary>
    public Job(string folder)
    {
        Folder = folder;
        fields = JsonDocument.Parse(File.ReadAllText(Path.Combine(folder, "job.json"))).RootElement;
        foreach (JsonProperty field in fields.EnumerateObject())
        {
            if (!Known.Contains(field.Name) && IsTruthy(field.Value))
            {
                throw Failures.Unsupported($"the C# host has no setting `{field.Name}`");
            }
        }
        RequireOneOf("task", "measure");
        RequireOneOf("runtime", "ort");
        RequireOneOf("mode", "full", "inference_only");
        if (Scenario is not ("single_stream" or "closed_loop"))
        {
            throw Failures.Unsupported($"the C# host has no scenario `{Scenario}`", "use `host: python`");
        }
    }

    public string Folder { get; }
    /// <summary>ONNX Runtime's own, resolved: the host applies them and decides nothing.</summary>
    public JsonElement Settings => fields.GetProperty("settings");
    public string Scenario => fields.GetProperty("scenario").GetProperty("name").ToString();
    public int Concurrency => Field(fields.GetProperty("scenario"), "concurrency")?.GetInt32() ?? 1;
    public bool InferenceOnly => Field(fields, "mode")?.GetString() == "inference_only";
    public int Runs => Field(fields, "runs")?.GetInt32() ?? 1;
    public string Model => fields.GetProperty("model").GetProperty("path").ToString();
    public string ModelPrecision =>
        Field(fields.GetProperty("model"), "precision")?.GetString() ?? "fp32";
    public JsonProperty[] Dims =>
        Field(fields.GetProperty("model"), "dims")?.EnumerateObject().ToArray() ?? [];

    public Tensor[][] ReadGroups() => [.. fields.GetProperty("groups").EnumerateArray().Select(Read)];

    /// <summary>The inputs that an <c>infer</c> command is about.</summary>
    public Tensor[] ReadBatch() =>
        Read(JsonDocument.Parse(File.ReadAllText(Path.Combine(Folder, "batch.json"))).RootElement);

    private static Tensor[] Read(JsonElement group) => [.. group.EnumerateArray().Select(Tensor.Read)];

    private static bool IsTruthy(JsonElement value) =>
        value.GetRawText() is not ("null" or "false" or "0" or "\"\"" or "[]" or "{}");

    private static JsonElement? Field(JsonElement parent, string name) =>
        parent.TryGetProperty(name, out JsonElement value) && value.ValueKind != JsonValueKind.Null
            ? value
            : null;

    private void RequireOneOf(string name, params string[] choices)
    {
        if (Field(fields, name)?.GetString() is { } value && !choices.Contains(value))
        {
            throw Failures.Unsupported($"the C# host has no {name} `{value}`");
        }
    }
}
