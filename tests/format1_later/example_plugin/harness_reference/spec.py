"""What the orchestrator knows of the runtime. Every command imports this, so it stays light."""

from pathlib import Path

from harness.plugin import Runtime


class ReferenceSpec(Runtime):
    title = "ONNX reference"
    package = "onnx"
    formats = ("onnx",)
    backend = "harness_reference.backend:ReferenceBackend"
    deploy_template = Path(__file__).with_name("deploy.py.j2")
