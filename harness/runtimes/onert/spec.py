"""Samsung's onert. A device is one of its backends."""

from pathlib import Path

from harness.protocol.runtime import Runtime
from harness.runtimes.onert import config


class OnertSpec(Runtime):
    title = package = "onert"
    colour = "#cc79a7"
    backend = "harness.runtimes.onert.backend:Onert"
    deploy_template = Path(__file__).with_name("deploy.py.j2")
    formats = ("circle",)
    devices = ("cpu", "ruy", "xnnpack", "acl_neon", "acl_cl", "gpu_cl", "trix")
    cpu_devices = ("cpu", "ruy", "xnnpack", "acl_neon")
    precisions = ("fp32", "tf32")
    sets_threads = False  # its convolutions use every CPU
    resolve = staticmethod(config.resolve)
