namespace Harness;

/// <summary>
/// A closed loop: each client, on its own thread, sends a request when its last
/// has returned.
/// </summary>
internal sealed class Clients(Loop[] loops)
{
    private int finished;

    public Loop Last => loops[^1];
    public List<long> TotalNs { get; } = [];
    public double RequestsPerSecond { get; private set; }

    public void Serve(long durationNs, long warmupNs)
    {
        long begin = Clock.Now() + warmupNs;
        var running = Array.ConvertAll(loops, loop => Task.Factory.StartNew(
            () => KeepBusy(loop, begin, begin + durationNs), TaskCreationOptions.LongRunning));
        foreach (var client in running)
        {
            (List<long> latencies, long elapsedNs) = client.GetAwaiter().GetResult();
            TotalNs.AddRange(latencies);
            RequestsPerSecond += 1e9 * latencies.Count / elapsedNs;
        }
    }

    private (List<long> Latencies, long ElapsedNs) KeepBusy(Loop loop, long begin, long deadline)
    {
        List<long> latencies = [];
        long start, end;
        try
        {
            while ((start = Clock.Now()) < begin)
            {
                loop.RepeatFirstCycle();
            }
            do
            {
                loop.RepeatFirstCycle();
                latencies.AddRange(loop.TotalNs);
            }
            while ((end = Clock.Now()) < deadline);
        }
        finally
        {
            Interlocked.Increment(ref finished);
        }
        // Stay in flight, or the others' last requests would see an emptier machine.
        while (Volatile.Read(ref finished) < loops.Length)
        {
            loop.RepeatFirstCycle();
        }
        return (latencies, end - start);
    }
}
