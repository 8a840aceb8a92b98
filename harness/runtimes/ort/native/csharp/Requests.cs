using static Harness.Api;

namespace Harness;

/// <summary>The state of one request in flight. It never reads a clock.</summary>
internal abstract class Request(nint[] outputNames, Tensor[][] groups)
{
    protected sealed record Feed(nint[] Names, nint[] Values);

    // Wrapping shares the tensor's memory, so a deployment does it once a buffer.
    protected Feed[] Feeds { get; } = Array.ConvertAll(groups, group => new Feed(
        Array.ConvertAll(group, tensor => Utf8(tensor.Name)), Array.ConvertAll(group, Values.From)));

    protected nint[] OutputNames => outputNames;
    protected nint RunOptions { get; } = Get(Function.CreateRunOptions);

    /// <summary>Returns only when the inputs are on the device.</summary>
    public abstract void SetInputs(int group);

    /// <summary>Returns only when the device has finished.</summary>
    public abstract void Execute();

    /// <summary>Frees the last run's outputs. Never timed.</summary>
    public virtual void DropOutputs()
    {
    }

    /// <summary>Copies and flattens the last run's outputs. Never timed.</summary>
    public Tensor[] NamedOutputs() =>
        [.. HostOutputs().SelectMany((value, index) => Values.Flatten(Text(outputNames[index]), value))];

    protected abstract nint[] HostOutputs();
}

/// <summary>Full mode: one call copies the inputs, runs, and brings the outputs back.</summary>
internal sealed unsafe class PlainRequest(nint session, nint[] outputNames, Tensor[][] groups)
    : Request(outputNames, groups)
{
    private readonly nint[] outputs = new nint[outputNames.Length];
    private int current;

    public override void SetInputs(int group) => current = group;

    public override void Execute()
    {
        Feed feed = Feeds[current];
        fixed (nint* names = feed.Names, values = feed.Values, wanted = OutputNames, results = outputs)
        {
            Call(
                Function.Run, session, RunOptions, (nint)names, (nint)values, feed.Names.Length,
                (nint)wanted, outputs.Length, (nint)results);
        }
    }

    public override void DropOutputs()
    {
        foreach (ref nint output in outputs.AsSpan())
        {
            Invoke(Function.ReleaseValue, output);
            output = 0;
        }
    }

    protected override nint[] HostOutputs() => outputs;
}

/// <summary>Inference-only mode: inputs and outputs stay on the device.</summary>
internal sealed class BoundRequest(
    nint session, nint[] outputNames, Tensor[][] groups, nint deviceMemory, bool onCpu)
    : Request(outputNames, groups)
{
    private readonly nint binding = Get(Function.CreateIoBinding, session);

    public override void SetInputs(int group)
    {
        Feed feed = Feeds[group];
        for (int i = 0; i < feed.Names.Length; i++)
        {
            Call(Function.BindInput, binding, feed.Names[i], feed.Values[i]); // copies to the device now
        }
        BindOutputs(deviceMemory);
        Call(Function.SynchronizeBoundInputs, binding);
    }

    public override void Execute()
    {
        Call(Function.RunWithBinding, session, RunOptions, binding);
        if (!onCpu)
        {
            Call(Function.SynchronizeBoundOutputs, binding); // DirectML only submits the work
        }
    }

    protected override nint[] HostOutputs()
    {
        if (!onCpu) // the API cannot copy a device's tensor, so one more run delivers it
        {
            BindOutputs(Memory());
            Execute();
        }
        return GetList(Function.GetBoundOutputValues, binding, Allocator);
    }

    private void BindOutputs(nint memory)
    {
        Invoke(Function.ClearBoundOutputs, binding); // their shapes may change with the inputs'
        foreach (nint name in OutputNames)
        {
            Call(Function.BindOutputToDevice, binding, name, memory);
        }
    }
}
