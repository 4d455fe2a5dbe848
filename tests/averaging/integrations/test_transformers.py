"""One peer with the callback must end where Trainer alone does."""

import peft
import pytest
import torch
import transformers

from averaging import AveragingError, DiLoCo, LocalSGD, SyncGradients
from averaging.integrations.transformers import PeermeanCallback
from averaging.training.attachment import Attachment
from tests.helpers import all_same

pytestmark = pytest.mark.filterwarnings("ignore")

TOKENS = torch.randint(50, (24, 5), generator=torch.Generator().manual_seed(0))  # 4 of each row are predicted


def trainer(folder, *callbacks, kind=transformers.Trainer, lora=False, **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    )
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM")) if lora else model
    usual = {"max_steps": 8, "per_device_train_batch_size": 2, "learning_rate": 0.01, "adam_epsilon": 1e-3}
    usual |= {"save_strategy": "no", "use_cpu": True, "report_to": "none", "disable_tqdm": True}
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    arguments = transformers.TrainingArguments(str(folder), **usual | options)
    return kind(model, arguments, train_dataset=data, eval_dataset=data[:2], callbacks=list(callbacks))


def trained(each, **options):
    each.train(**options)
    return list(each.model.parameters())


@pytest.fixture
def callback(run, shared_swarm):
    nodes = iter(shared_swarm.nodes)
    return lambda strategy, **options: PeermeanCallback(run=run.prefix, strategy=strategy, node=next(nodes), **options)


def test_a_custom_loss_that_never_calls_the_model_counts(callback, tmp_path):
    class ByParts(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model.transformer(inputs["input_ids"]).last_hidden_state[..., 0].square().mean()

    each = trainer(tmp_path, ours := callback(SyncGradients()), kind=ByParts)
    torch.testing.assert_close(trained(each), trained(trainer(tmp_path, kind=ByParts)))
    assert ours.averager.steps == 8 and type(each) is ByParts


def test_a_target_runs_the_whole_schedule_over_several_passes(callback, tmp_path):
    rounds = []
    trained(trainer(tmp_path, callback(SyncGradients(), on_round=rounds.append), max_steps=1))
    target = 3 * sum(rounds[0].weights.values())
    each = trainer(tmp_path, ours := callback(SyncGradients(target_batch_size=target)))
    torch.testing.assert_close(trained(each), trained(trainer(tmp_path, gradient_accumulation_steps=3)))
    assert ours.averager.steps == each.state.global_step == each.lr_scheduler.last_epoch == 8


@pytest.mark.parametrize(
    ("strategy", "lora"),
    [(DiLoCo(2), False), (DiLoCo(4, fragments=2, delay=1), True), (SyncGradients(target_batch_size=24), False)],
    ids=["diloco", "streaming LoRA", "target"],
)
def test_a_checkpoint_resumes_exactly(callback, tmp_path, strategy, lora):
    whole = trained(trainer(tmp_path, callback(strategy), lora=lora, save_strategy="steps", save_steps=5))
    resumed = trainer(tmp_path, callback(strategy), lora=lora)
    assert all_same([trained(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-5")), whole])
    saved = torch.load(tmp_path / "checkpoint-5" / "peermean.pt", weights_only=True)
    assert saved["tensors"] == [None] * len(whole) and not saved["metadata"]["state"]


def weights_in(folder):
    return list(transformers.GPT2LMHeadModel.from_pretrained(folder).parameters())


@pytest.mark.parametrize("when", ["steps", "epoch"])
def test_the_last_checkpoint_holds_the_final_model(callback, tmp_path, when):
    final = trained(trainer(tmp_path, callback(DiLoCo(3)), save_strategy=when, save_steps=4))
    assert all_same([final, weights_in(tmp_path / "checkpoint-8")])


def test_it_ends_on_the_best_model_when_asked_to(callback, tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    often = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    each = trainer(tmp_path, callback(DiLoCo(3)), **best, **often)
    assert all_same([trained(each), weights_in(each.state.best_model_checkpoint)])


def test_a_flush_that_fails_still_leaves_the_last_checkpoint(callback, tmp_path, monkeypatch):
    def fail(_):
        raise AveragingError("cut off")

    monkeypatch.setattr(Attachment, "flush", fail)
    each = trainer(tmp_path, callback(LocalSGD(3)), save_strategy="steps", save_steps=4)
    with pytest.raises(AveragingError, match="cut off"):
        each.train()
    assert all_same([each.model.parameters(), weights_in(tmp_path / "checkpoint-8")])


def test_a_peer_takes_its_own_order_once_another_joins(run, callback, shared_swarm, tmp_path):
    class Joins(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                model = trainer(tmp_path).model
                optimizer = torch.optim.AdamW([{"params": list(group["params"])} for group in groups_of(model)])
                run.attach(optimizer, LocalSGD(100), model=model, node=shared_swarm.nodes[4])
            if state.global_step == 11:
                run.averagers[0].shutdown()

    def groups_of(model):
        twin = trainer(tmp_path)
        twin.model = model
        return twin.create_optimizer().param_groups

    def rows_seen(*callbacks):
        each, seen = trainer(tmp_path, *callbacks, max_steps=12), []
        each.model.transformer.wte.register_forward_pre_hook(lambda _, ids: seen.extend(ids[0].tolist()))
        each.train()
        return seen

    alone, joined = rows_seen(), rows_seen(callback(LocalSGD(100)), Joins())
    assert joined[:4] == alone[:4] and joined != alone and sorted(joined) == sorted(alone)
