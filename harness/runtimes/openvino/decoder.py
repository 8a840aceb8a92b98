"""Step an exported decoder in OpenVINO. A deployment script holds a copy of this code."""

import copy
from typing import Any

import numpy as np
import openvino as ov
from openvino._offline_transformations import apply_make_stateful_transformation


class OpenVinoDecoder:
    """Keeps the KV cache as model state, which requires a fixed batch size."""

    route = "a plain ONNX export, with its cache as the state of the model"

    def __init__(
        self, core: Any, model: Any, encoder: Any, batch: int, device: str, properties: Any
    ) -> None:
        # `reshape` would rewrite the layers that unpack int4 weights, which then become floats.
        for graph in filter(None, (model, encoder)):
            for parameter in graph.get_parameters():
                shape = [ov.Dimension(batch), *list(parameter.get_partial_shape())[1:]]
                parameter.set_partial_shape(ov.PartialShape(shape))
            graph.validate_nodes_and_infer_types()
        pasts = [name for port in model.inputs for name in port.names if name.startswith("past.")]
        apply_make_stateful_transformation(
            model, {n: n.replace("past.", "present.") for n in pasts}
        )
        self.compiled = core.compile_model(model, device, properties)
        self._compiled_encoder = encoder and core.compile_model(encoder, device, properties)
        self._create_requests()
        self._cross = [n for port in model.inputs for n in port.names if n.startswith("cross.")]

    def client(self) -> "OpenVinoDecoder":
        other = copy.copy(self)
        other._create_requests()
        return other

    def _create_requests(self) -> None:
        self._request = self.compiled.create_infer_request()
        self._encoder = self._compiled_encoder and self._compiled_encoder.create_infer_request()

    def start(self, batch: int, source: Any, length: int) -> None:
        self._request.reset_state()
        if self._encoder:
            self._encoder.infer([source], share_inputs=True, share_outputs=True)
            for name in self._cross:
                self._request.set_tensor(name, self._encoder.get_tensor(name))

    def step(self, tokens: Any) -> Any:
        self._request.set_tensor("input_ids", ov.Tensor(np.ascontiguousarray(tokens)))
        return self._request.infer(share_outputs=True)[0]
