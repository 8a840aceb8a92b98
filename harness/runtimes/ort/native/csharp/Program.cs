using System.Diagnostics;
using System.Runtime.InteropServices;

namespace Harness;

/// <summary>
/// The measure task: load and prepare a model, then run it as the orchestrator commands.
/// Started as <c>dotnet host.dll JOB_FOLDER</c>. It follows harness/worker/measure.py step by step.
/// </summary>
internal sealed class Program(Job job)
{
    private readonly Dictionary<string, long> phasesNs = [];
    private readonly Dictionary<string, long?> rssBytes = [];

    private static int Main(string[] arguments)
    {
        if (arguments is not [var folder])
        {
            Console.Error.WriteLine("usage: dotnet host.dll JOB_FOLDER");
            return 2;
        }
        Channel.Started();
        try
        {
            new Program(new Job(folder)).Perform();
            return 0;
        }
        catch (Exception error)
        {
            Console.Error.WriteLine(error);
            RefusalException why = Failures.Describe(error);
            Channel.Report("error", new { status = why.Status, reason = why.Message, remedy = why.Remedy });
            return 1;
        }
    }

    private void Perform()
    {
        var backend = new OnnxRuntime(job);
        Timed("import", "baseline", backend.Import);
        Timed("load", "load", backend.Load);
        Timed("prepare", "prepare", backend.Prepare);

        Tensor[][] groups = job.ReadGroups();
        Loop NewLoop(int runs) => new(backend, groups, job.InferenceOnly, runs);
        Loop loop = NewLoop(job.Runs);
        Channel.Announce("first_run");
        loop.Run(1, 0);
        phasesNs["first_run"] = loop.TotalNs[0];
        Channel.Ready(loop.LastCycleNs);

        Channel.Announce("execute");
        Clients? clients = null;
        for (Command? command; (command = Channel.NextCommand()) is not { Name: "finish" };)
        {
            switch (command?.Name)
            {
                case null:
                    return; // the orchestrator is gone
                case "run" when job.Scenario == "single_stream":
                    loop.Run(command.Amount, command.WarmupNs);
                    break;
                case "run":
                    clients = new([.. Enumerable.Range(0, job.Concurrency).Select(_ => NewLoop(1))]);
                    clients.Serve(command.Amount, command.WarmupNs);
                    break;
                default:
                    throw Failures.Unsupported($"the C# host has no command `{command.Name}`");
            }
            GC.Collect(0); // or the protocol's own garbage would look like a leak
            Channel.Turn(loop.LastCycleNs, Environment.WorkingSet);
        }
        rssBytes["execute"] = Environment.WorkingSet;
        long peak = Process.GetCurrentProcess().PeakWorkingSet64;
        rssBytes["peak"] = peak > 0 ? peak : null; // .NET does not know it on macOS

        Channel.Announce("finish");
        SendResult(backend, loop, clients);

        Channel.Announce("check");
        while (Channel.NextCommand() is not null) // each is `infer`
        {
            Tensor[] inputs = job.ReadBatch();
            Request request = backend.CreateRequest([inputs]);
            request.SetInputs(0);
            request.Execute();
            Channel.Report("outputs", new { outputs = WriteOutputs(request.NamedOutputs(), "batch") });
            request.DropOutputs();
            GC.KeepAlive(inputs);
        }
        GC.KeepAlive(groups); // the runtime has pointed into them until now
    }

    private void Timed(string phase, string memoryName, Action step)
    {
        Channel.Announce(phase);
        long start = Clock.Now();
        step();
        phasesNs[phase] = Clock.Now() - start;
        rssBytes[memoryName] = Environment.WorkingSet;
    }

    private void SendResult(OnnxRuntime backend, Loop loop, Clients? clients)
    {
        WriteSamples("samples.bin", clients?.TotalNs.ToArray() ?? loop.TotalNs);
        if (clients is null && !backend.Combined.Contains("io"))
        {
            WriteSamples("execute.bin", loop.ExecuteNs);
        }
        Channel.Report("result", new
        {
            phases_ns = phasesNs,
            rss_bytes = rssBytes,
            requests_per_s = clients?.RequestsPerSecond,
            outputs = (clients?.Last ?? loop).Outputs().Select((tensors, group) => WriteOutputs(tensors, $"{group}")),
            actual = backend.Actual(),
            combined = backend.Combined,
            device_memory_bytes = (long?)null,
        });
    }

    private void WriteSamples(string name, long[] samples)
    {
        using FileStream stream = File.Create(Path.Combine(job.Folder, name));
        stream.Write(MemoryMarshal.AsBytes<long>(samples.AsSpan()));
    }

    private IEnumerable<object> WriteOutputs(Tensor[] outputs, string stem) => outputs.Select(
        (output, number) => output.Write(Path.Combine(job.Folder, $"output-{stem}-{number}.bin")));
}
