"""Times `Seq2SeqTrainer` at one setting. It runs in the peers' environment.

    python benchmarks/seq2seq_trainer.py JOB.json

Prints real target tokens a second, after the first few updates.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import peft
import transformers

_WARM_UP = 3


class TimedTrainer(transformers.Seq2SeqTrainer):
    started, tokens = 0.0, 0

    def training_step(self, model: Any, inputs: Any, *others: Any, **options: Any) -> Any:
        if self.state.global_step == _WARM_UP:
            self.started, self.tokens = time.perf_counter(), 0
        self.tokens += int((inputs["labels"] != -100).sum())
        return super().training_step(model, inputs, *others, **options)


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text("utf-8"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    model: Any = transformers.AutoModelForSeq2SeqLM.from_pretrained(job["model"])
    if rank := job["lora_rank"]:
        adapters = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=rank, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters)
    pairs = [tokenizer(source, text_target=target) for source, target in job["pairs"]]
    settings = transformers.Seq2SeqTrainingArguments(
        job["scratch"],
        max_steps=_WARM_UP + job["steps"],
        per_device_train_batch_size=job["batch"],
        bf16=job["bfloat16"],
        use_cpu=job["on_cpu"],
        optim="adamw_torch_fused",
        train_sampling_strategy="group_by_length",
        save_strategy="no",
        disable_tqdm=True,
    )
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
    trainer = TimedTrainer(model, settings, collator, pairs)
    trainer.train()
    print(json.dumps({"rate": trainer.tokens / (time.perf_counter() - trainer.started)}))


if __name__ == "__main__":
    main()
