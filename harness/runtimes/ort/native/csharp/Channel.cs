using System.Globalization;
using System.Text;
using System.Text.Json;

namespace Harness;

/// <param name="Amount">Cycles to run, or nanoseconds to serve.</param>
internal sealed record Command(string Name, long Amount, long WarmupNs);

/// <summary>The worker's end of the protocol: commands on stdin, events on stdout.</summary>
internal static class Channel
{
    private static readonly Stream Events = Console.OpenStandardOutput();
    private static readonly StreamReader Commands = new(Console.OpenStandardInput());

    // The frequent events are written by hand: the serialiser's start-up would count as cold start.
    public static void Started() => Send("started", $"\"pid\": {Environment.ProcessId}");

    /// <summary>Names what comes next, so that even a crash is reported with its phase.</summary>
    public static void Announce(string phase) => Send("phase", $"\"name\": \"{phase}\"");

    public static void Ready(long cycleNs) => Send("ready", $"\"cycle_ns\": {cycleNs}");

    public static void Turn(long cycleNs, long rss) =>
        Send("turn", $"\"cycle_ns\": {cycleNs}, \"rss\": {rss}");

    public static void Report(string name, object fields) =>
        Send(name, JsonSerializer.Serialize(fields)[1..^1]);

    /// <summary>Null when the orchestrator is gone.</summary>
    public static Command? NextCommand()
    {
        while (Commands.ReadLine() is { } line)
        {
            if (line.Split(' ', StringSplitOptions.RemoveEmptyEntries) is [var name, .. var numbers])
            {
                return new Command(name, Number(numbers, 0), Number(numbers, 1));
            }
        }
        return null;
    }

    private static long Number(string[] words, int index) =>
        index < words.Length ? long.Parse(words[index], CultureInfo.InvariantCulture) : 0;

    // The first newline ends whatever the runtime has half printed.
    private static void Send(string name, string fields) =>
        Events.Write(Encoding.UTF8.GetBytes($"\n{{\"event\": \"{name}\", {fields}}}\n"));
}
