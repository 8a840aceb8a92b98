using System.Diagnostics;

namespace Harness;

internal static class Clock
{
    private static readonly long Origin = Stopwatch.GetTimestamp();
    private static readonly double NsPerTick = 1e9 / Stopwatch.Frequency;

    public static long Now() => (long)((Stopwatch.GetTimestamp() - Origin) * NsPerTick);
}

/// <summary>
/// The one place where C# reads a clock around an inference. It times cycles: one run of each
/// group of inputs, in order. A run allocates nothing, so the collector never interrupts one.
/// </summary>
internal sealed class Loop
{
    private readonly Request request;
    private readonly int groups;
    private readonly bool full;
    private readonly bool refill;
    private int next;

    public Loop(OnnxRuntime backend, Tensor[][] inputs, bool inferenceOnly, int runs)
    {
        request = backend.CreateRequest(inputs);
        groups = inputs.Length;
        full = !inferenceOnly;
        refill = full || groups > 1;
        TotalNs = new long[runs * groups];
        ExecuteNs = new long[TotalNs.Length];
        Array.Clear(TotalNs); // touched now, so that no run pays for their pages
        Array.Clear(ExecuteNs);
        if (!refill)
        {
            request.SetInputs(0);
        }
    }

    public long[] TotalNs { get; }
    public long[] ExecuteNs { get; }
    public long LastCycleNs => TotalNs[(next - groups)..next].Sum();

    /// <summary>Runs untimed for a while, then times cycles with no pause in between.</summary>
    public void Run(long cycles, long warmupNs)
    {
        long last = next + cycles * groups;
        long warm = Clock.Now() + warmupNs;
        int before = 0, after = 0; // warm-up cycles, around its deadline
        while (next < last)
        {
            // The deadline may pass while we are descheduled, so a short run is repeated a few times more.
            bool early = Clock.Now() < warm;
            bool warmingUp = early || after < Math.Min(32, before / 16);
            before += early ? 1 : 0;
            after += warmingUp && !early ? 1 : 0;
            for (int group = 0; group < groups; group++)
            {
                request.DropOutputs();
                long start = Clock.Now();
                if (refill)
                {
                    request.SetInputs(group);
                }
                long filled = Clock.Now();
                request.Execute(); // in full mode this also brings the outputs to host memory
                long executed = Clock.Now();
                TotalNs[next] = executed - (full ? start : filled);
                ExecuteNs[next++] = executed - filled;
            }
            if (warmingUp) // the same code, so equally warm; the next cycle overwrites these samples
            {
                next -= groups;
            }
        }
    }

    public void RepeatFirstCycle()
    {
        next = 0;
        Run(1, 0);
    }

    /// <summary>Each group's outputs. All but the last are computed again.</summary>
    public Tensor[][] Outputs()
    {
        var byGroup = new Tensor[groups][];
        byGroup[^1] = request.NamedOutputs();
        for (int group = 0; group < groups - 1; group++)
        {
            request.DropOutputs();
            request.SetInputs(group);
            request.Execute();
            byGroup[group] = request.NamedOutputs();
        }
        return byGroup;
    }
}
