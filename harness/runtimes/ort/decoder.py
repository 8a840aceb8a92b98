"""Step an exported decoder in ONNX Runtime. A deployment script holds a copy of this code."""

from typing import Any

import numpy as np
import onnxruntime as ort


class OrtDecoder:
    """Binds each step's outputs as the next step's inputs, to keep the cache on the device."""

    route = "a plain ONNX export, with its cache bound on the device"

    def __init__(self, session: Any, encoder: Any, device: dict[str, Any]) -> None:
        self._session, self._encoder, self._device = session, encoder, device
        self._pasts = [past for past in session.get_inputs() if past.name.startswith("past.")]
        self._presents = [past.name.replace("past.", "present.") for past in self._pasts]

    def client(self) -> "OrtDecoder":
        return OrtDecoder(self._session, self._encoder, self._device)

    def start(self, batch: int, source: Any, length: int) -> None:
        self._cache = {}
        for past in self._pasts:
            dtype = np.float16 if past.type == "tensor(float16)" else np.float32
            empty = np.empty((batch, past.shape[1], 0, past.shape[3]), dtype)
            self._cache[past.name] = ort.OrtValue.ortvalue_from_numpy(empty)
        if self._encoder:
            binding = self._encoder.io_binding()
            names = [output.name for output in self._encoder.get_outputs()]
            binding.bind_cpu_input(self._encoder.get_inputs()[0].name, source)
            self._cache |= zip(names, self._run(self._encoder, binding, names), strict=True)

    def step(self, tokens: Any) -> Any:
        binding = self._session.io_binding()
        binding.bind_cpu_input("input_ids", tokens := np.ascontiguousarray(tokens))
        for name, value in self._cache.items():
            binding.bind_ortvalue_input(name, value)
        binding.bind_output("logits")
        logits, *cache = self._run(self._session, binding, self._presents)
        self._cache |= zip((past.name for past in self._pasts), cache, strict=True)
        return logits.numpy()

    def _run(self, session: Any, binding: Any, on_device: list[str]) -> list[Any]:
        for name in on_device:
            binding.bind_output(name, **self._device)
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        binding.clear_binding_inputs()  # or each step's outputs would keep all earlier ones alive
        return list(binding.get_outputs())
