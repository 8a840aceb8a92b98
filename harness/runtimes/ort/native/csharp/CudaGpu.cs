using System.Runtime.InteropServices;

namespace Harness;

internal sealed record CudaGpu(string Name, bool HasTf32)
{
    private const int ComputeCapabilityMajor = 75, Ampere = 8, LongestName = 256;

    /// <summary>Asked of the driver, so CUDA_VISIBLE_DEVICES applies as it does to the runtime.</summary>
    public static unsafe CudaGpu Describe(int index)
    {
        nint driver = Api.Open(OperatingSystem.IsWindows() ? "nvcuda.dll" : "libcuda.so.1");
        nint Export(string function) => NativeLibrary.GetExport(driver, function);
        var init = (delegate* unmanaged<uint, int>)Export("cuInit");
        var getDevice = (delegate* unmanaged<int*, int, int>)Export("cuDeviceGet");
        var getName = (delegate* unmanaged<byte*, int, int, int>)Export("cuDeviceGetName");
        var getAttribute = (delegate* unmanaged<int*, int, int, int>)Export("cuDeviceGetAttribute");

        int device = 0, major = 0;
        byte* name = stackalloc byte[LongestName];
        if (init(0) != 0 || getDevice(&device, index) != 0 || getName(name, LongestName, device) != 0
            || getAttribute(&major, ComputeCapabilityMajor, device) != 0)
        {
            throw Failures.Unavailable($"the NVIDIA driver has no GPU {index}");
        }
        return new CudaGpu(Api.Text((nint)name), major >= Ampere);
    }
}
