"""OpenVINO GenAI's continuous batching."""

from collections.abc import Callable
from importlib.metadata import version

import numpy as np
import openvino
import openvino_genai as genai

from ..method import Load
from .converted import converted

LABEL = f"OpenVINO GenAI {version('openvino-genai')}"

_PRECISIONS = {"bfloat16": "bf16", "float32": "f32"}
_NO_TOKEN = 1 << 30


def load(model: str, dtype: str) -> Callable[[Load], list[list[int]]]:
    arguments = ["export", "openvino", "--model", model, "--task", "text-generation-with-past"]
    folder = converted(model, "optimum-cli", *arguments, "--weight-format", "fp16")
    # Room for every workload at once, so that nothing is chunked, queued or preempted.
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.max_num_batched_tokens, scheduler.max_num_seqs = 2, 2048, 1024
    properties = {"INFERENCE_PRECISION_HINT": _PRECISIONS[dtype]}
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)

    def search(load: Load) -> list[list[int]]:
        config = pipeline.get_config()
        config.do_sample = False
        config.num_beams = config.num_return_sequences = load.width
        config.max_new_tokens = load.tokens
        # Its beams end at an end token in spite of min_new_tokens and ignore_eos.
        config.eos_token_id, config.stop_token_ids = _NO_TOKEN, {_NO_TOKEN}
        prompts = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in load.prompts]
        results = pipeline.generate(prompts, [config] * len(prompts))
        return [beam for result in results for beam in result.m_generation_ids]

    return search
