"""Reads a checkpoint and its ids, and writes their folder whole or not at all."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import GenerationConfig

from ...engine.arrays import NONE
from ...engine.catalog.catalog import Catalog
from ...engine.catalog.storage.archive import write_file
from ...engine.errors import LoadError, quote
from ...engine.inputs.prompt_format import PromptFormat
from ...engine.model.checkpoint import Checkpoint
from ...engine.model.loading import describe, naming_model, vocabulary_of
from ...engine.options import Options
from ...engine.recommender import ITEMS_FILE, Recommender, is_recommender_folder
from ...engine.tokenizer.vocabulary import Vocabulary
from .codebooks import CodeFlags, CodeReader
from .id_files import read_codes
from .items import build_items
from .network import Network
from .state_dicts import read_state_dict

_SAMPLE_ITEMS = 2
_STATE_DICTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
_PRETRAINED_FILES = ("model.safetensors", "adapter_model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class Sources:
    checkpoint: str
    ids: Path
    first_id: int | None
    codes: CodeFlags


def pack(sources: Sources, asked: Mapping[str, Any], out: Path) -> dict[str, list[str]]:
    """`asked` has some fields of `Recommender`. Returns what was inferred, by topic."""
    Recommender(**asked)  # It checks them, which should not wait for a large model.
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise LoadError(f"{out} exists. Give each release a new folder, or remove this one.")
    table = read_codes(sources.ids, are_codes=bool(sources.codes))
    if table is None and sources.codes:
        raise LoadError(f"{sources.ids} holds no code numbers, so leave out the flags for those.")
    network = _read_network(sources.checkpoint)
    size = len(network.module.get_output_embeddings().weight)
    options = Options(enable_generation_config=False)
    info = describe(sources.checkpoint, network.module, network.tokenizer, size, 0, options)
    vocabulary = vocabulary_of(network.tokenizer, info)
    reader = CodeReader(vocabulary, info, network.heads, sources.codes)
    items = build_items(sources.ids, table, sources.first_id, reader, vocabulary)
    fields = {"softmax_over": "level", **asked} if network.heads else asked
    recommender = Recommender(**fields, after_item=network.after_item, codebooks=items.codebooks)
    prompt = _sample_prompt(recommender, items.catalog, vocabulary)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".hornbeam-pack-", dir=out.parent) as scratch:
            _save(network, folder := Path(scratch, "folder"))
            write_file(items.catalog, vocabulary, folder / ITEMS_FILE)
            recommender.write(folder)
            for file in folder.glob("*.safetensors"):  # They are written for their owner alone.
                shutil.copymode(folder / ITEMS_FILE, file)
            folder.rename(out)
    except Exception as error:  # safetensors has an error of its own for a full disk.
        raise LoadError(f"Cannot write {out}: {error}") from error
    return {
        "Model": network.notes,
        "Items": items.notes,
        "Score": _scoring(recommender),
        "Prompt": prompt,
    }


def _read_network(name: str) -> Network:
    if is_recommender_folder(name):
        raise LoadError(f"{name} is packed already. Give the checkpoint that it was made from.")
    with naming_model(name), torch.no_grad():
        if (path := Path(name)).suffix.lower() in _STATE_DICTS and not path.exists():
            raise LoadError("there is no such file.")
        if not path.is_file():
            return _read_pretrained(name)
        if path.name in _PRETRAINED_FILES and any(path.parent.glob("*config.json")):
            raise LoadError("it has a config beside it. Give its folder.")
        return read_state_dict(path)


def _read_pretrained(name: str) -> Network:
    checkpoint = Checkpoint.find(name, None)
    module, tokenizer = checkpoint.read(checkpoint.stored_dtype(), allow_unused=False)
    notes = [f"A {module.config.model_type} with {module.num_parameters():,} weights."]
    notes += [f"The adapter is merged into {checkpoint.base}."] * bool(checkpoint.adapter)
    notes += ["It has no tokenizer."] * (tokenizer is None)
    return Network(module, tokenizer, notes=notes)


def _save(network: Network, folder: Path) -> None:
    # transformers refuses to save settings that it loads, such as a temperature without sampling.
    settings = network.module.generation_config
    network.module.generation_config = GenerationConfig()
    network.module.save_pretrained(folder)
    settings.to_json_file(folder / "generation_config.json")
    if network.tokenizer is not None:
        network.tokenizer.save_pretrained(folder)


def _sample_prompt(recommender: Recommender, catalog: Catalog, vocabulary: Vocabulary) -> list[str]:
    most = recommender.history_items
    entries = catalog.entries.after(NONE, min(_SAMPLE_ITEMS, most or _SAMPLE_ITEMS))
    if name := vocabulary.markers.misspelled(recommender.template + recommender.separator):
        raise LoadError(f"The template or separator {vocabulary.speller.why_not(name)}.")
    if vocabulary.tokenizer is None and (recommender.template, recommender.separator) != ("{}", ""):
        raise LoadError("--template and --separator need a tokenizer, and the model has none.")
    prompt = PromptFormat(recommender, vocabulary).prompt(catalog.contents(entries))
    ids = vocabulary.encode_prompt(prompt)
    kept = f"the newest {most} items" if most else "all the items that fit"
    notes = [f"It holds {kept}; --history-items should match the training."]
    notes.append(f"The history {quote(catalog.labels(entries))} gives the tokens {ids}")
    return notes + ([] if vocabulary.tokenizer is None else [str(vocabulary.prompt_names(ids))])


def _scoring(recommender: Recommender) -> list[str]:
    notes = [f'softmax_over is "{recommender.softmax_over}".']
    if sizes := ", ".join(str(len(codebook)) for codebook in recommender.codebooks):
        return [*notes, f"The levels' codebooks have {sizes} tokens."]
    return [*notes, "No codebooks are known, so a level's is the tokens that the items have there."]
