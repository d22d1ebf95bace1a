"""Fine-tuning on text messages: MiniLM against a plain loop and against DDP, and LoRA on distilgpt2 on many workers.

Arguments choose among "loop", "ddp" and "lora". It downloads both models. The data is Tiago A. Almeida's and José María
Gómez Hidalgo's SMS Spam Collection.
"""

from __future__ import annotations

import copy
import logging
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers
from common import DATA, race, report, start_spark
from pyspark.ml.torch.distributor import TorchDistributor
from pyspark.sql import SparkSession
from sklearn.metrics import roc_auc_score
from torch import nn

import sparktrain as st
from sparktrain.torch import TorchModel

ENCODER, LANGUAGE_MODEL, TOKENS = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2", 48
BATCH, RATE, SEEDS, AUC, SIZES = 32, 2e-4, 5, 0.995, (250, 500, 1000, 2000, 4459)
Targets = dict[str, bool]


def messages() -> tuple[pd.DataFrame, pd.DataFrame]:
    table = pd.read_csv(DATA / "sms/SMSSpamCollection", sep="\t", names=["label", "text"], quoting=3)
    return table[table.index % 5 > 0].sample(frac=1, random_state=0), table[::5]


def classifier() -> nn.Module:
    torch.manual_seed(0)
    return transformers.AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=2)


def tokenizing(name: str) -> Callable[[dict[str, Any]], Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return lambda columns: tokenizer(list(columns["text"]), truncation=True, max_length=TOKENS)


def padded(tokens: Any, rows: torch.Tensor) -> dict[str, torch.Tensor]:
    ids = nn.utils.rnn.pad_sequence([torch.tensor(tokens["input_ids"][row]) for row in rows.tolist()], True)
    return {"input_ids": ids, "attention_mask": ids > 0}


def loop(module: nn.Module, tokenize: Callable[..., Any], table: pd.DataFrame, batch: int) -> nn.Module:
    """One epoch with fused AdamW, in which each minibatch is padded to its own longest row."""
    tokens, labels = tokenize(table), torch.tensor((table.label == "spam").to_numpy()).long()
    optimizer, batches = (
        torch.optim.AdamW(module.parameters(), RATE, fused=True),
        torch.randperm(len(table)).split(batch),
    )
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    module.train()
    for rows in batches:
        optimizer.zero_grad()
        module(**padded(tokens, rows), labels=labels[rows]).loss.backward()
        nn.utils.clip_grad_norm_(module.parameters(), 1.0, foreach=True)
        optimizer.step()
        scheduler.step()
    return module


@torch.no_grad()
def auc(module: nn.Module, tokenize: Callable[..., Any], test: pd.DataFrame) -> float:
    tokens = tokenize(test)
    order = torch.tensor(list(map(len, tokens["input_ids"]))).argsort()
    logits = torch.cat([module.eval()(**padded(tokens, rows)).logits for rows in order.split(64)])
    return roc_auc_score((test.label == "spam").to_numpy()[order], logits[:, 1] - logits[:, 0])


def ours(model: TorchModel, frame: Any, **options: Any) -> st.FittedModel:
    return st.ParameterAveragingTrainingMaster(num_workers=2, progress=False, **options).fit(model, frame, epochs=1)


def show_phases(fitted: st.FittedModel) -> None:
    phases = dict.fromkeys(event.phase for event in fitted.stats.events)
    print(f"  {len(fitted.rounds)} rounds: " + ", ".join(f"{own} {fitted.stats.seconds(own):.1f}" for own in phases))


def against_a_loop(spark: SparkSession) -> Targets:
    (train, test), module, tokenize = messages(), classifier(), tokenizing(ENCODER)
    model, frame = TorchModel(module, preprocess=tokenize), spark.createDataFrame(train[:2000]).cache()
    ours(model, spark.createDataFrame(train[:64]))
    times, scores = [], []
    for seed in range(SEEDS):  # One seed's AUC is too noisy to compare.
        torch.manual_seed(seed)
        runners = {
            "loop": lambda: loop(copy.deepcopy(module), tokenize, train[:2000], BATCH),
            "ours": partial(ours, model, frame, seed=seed),
        }
        took, trained = race(runners, 1)
        times.append(took)
        scores.append([auc(each, tokenize, test) for each in (trained["ours"].to_torch(), trained["loop"])])
        print("  AUC: ours {:.4f}, loop {:.4f}".format(*scores[-1]), flush=True)
    show_phases(trained["ours"])
    seconds, (own, theirs) = pd.DataFrame(times).mean(), np.mean(scores, axis=0)
    ratio = seconds["ours"] / seconds["loop"]
    return {
        f"an epoch takes {ratio:.2f} times the plain loop's {seconds['loop']:.0f} s, and at most 1.2": ratio <= 1.2,
        f"its AUC is {own:.4f}, and within 0.001 of the loop's {theirs:.4f}": own >= theirs - 0.001,
    }


def one_rank(table: pd.DataFrame) -> dict[str, torch.Tensor]:
    import torch.distributed as dist

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    module, own = classifier(), table[: len(table) // 2 * 2][dist.get_rank() :: 2]
    shared = nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True, forward_sync_buffers=False)
    loop(shared, tokenizing(ENCODER), own, BATCH // 2)
    dist.destroy_process_group()
    return module.state_dict()


def against_ddp(spark: SparkSession) -> Targets:
    """Each trains on ever more of the messages, and is timed by its first fit that reaches the AUC."""
    (train, test), module, tokenize = messages(), classifier(), tokenizing(ENCODER)
    model, frame = TorchModel(module, preprocess=tokenize), spark.createDataFrame(train).cache()
    distributor = TorchDistributor(num_processes=2, local_mode=False, use_gpu=False)
    distributor.logger.setLevel(logging.ERROR)
    ours(model, spark.createDataFrame(train[:64]))

    def with_ddp(rows: int) -> nn.Module:
        (trained := copy.deepcopy(module)).load_state_dict(distributor.run(one_rank, train[:rows]))
        return trained

    seconds = {"ddp": np.inf, "ours": np.inf}
    runners = {"ddp": with_ddp, "ours": lambda rows: ours(model, frame, train_ratio=rows / len(train)).to_torch()}
    for name, run in runners.items():
        for rows in SIZES:
            began, trained = time.perf_counter(), run(rows)
            took, score = time.perf_counter() - began, auc(trained, tokenize, test)
            print(f"  {name}: {rows} rows in {took:.1f} s, AUC {score:.4f}", flush=True)
            if score >= AUC:
                seconds[name] = took
                break
    ratio = seconds["ddp"] / seconds["ours"]
    return {f"AUC {AUC} comes {ratio:.2f} times sooner than with DDP, and at least 1.5": ratio >= 1.5}


def with_adapters() -> nn.Module:
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    module = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL)
    return get_peft_model(module, LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM", fan_in_fan_out=True))


def on_many_workers(spark: SparkSession) -> Targets:
    (train, test), module = messages(), with_adapters()
    model, scores = TorchModel(module, preprocess=tokenizing(LANGUAGE_MODEL)), {}
    frame, held_out = (spark.createDataFrame(table[["text"]]).cache() for table in (train[:2000], test[:500]))
    for workers in (1, 8):
        fitted = st.ParameterAveragingTrainingMaster(num_workers=workers).fit(model, frame, label=None, epochs=1)
        show_phases(fitted)
        scores[workers] = fitted.evaluate(held_out)["perplexity"]
    sent, gap = fitted.state.parameters.size, scores[8] / scores[1] - 1
    adapters = sum(weights.numel() for name, weights in module.named_parameters() if "lora_" in name)
    return {
        f"8 workers' perplexity is {scores[8]:.1f}, {gap:+.1%} from one's {scores[1]:.1f}, and within 2%": gap <= 0.02,
        f"a round sends {sent:,} parameters, of which {adapters:,} are the adapters'": sent == adapters,
    }


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    spark, parts = start_spark(), {"loop": against_a_loop, "ddp": against_ddp, "lora": on_many_workers}
    report({target: is_met for name in sys.argv[1:] or parts for target, is_met in parts[name](spark).items()})


if __name__ == "__main__":
    main()
