"""The public `Learner`: a sharded model that can also sample and be checkpointed."""

from collections.abc import Sequence
from pathlib import Path

from rl_megatron._config import RunConfig, Sampling, TrainerConfig
from rl_megatron._dist.agree import together
from rl_megatron._dist.memory import memory_explained
from rl_megatron._dist.ranks import join
from rl_megatron._errors import InputError
from rl_megatron._families.find import find_other_models, find_policy
from rl_megatron._families.spec import ModelSpec
from rl_megatron._families.tokenizer import load_tokenizer
from rl_megatron._generate.engine import Engine
from rl_megatron._generate.generic import make_engine
from rl_megatron._generate.interface import Answer, Request
from rl_megatron._learner.learner import ShardedModel, build_network, network_of, trained_network_of
from rl_megatron._learner.network import Network
from rl_megatron._store import checkpoint


class Learner(ShardedModel):
    """One model, sharded over the job's ranks, to train with a loss of your own.

    It knows nothing of rewards. Every rank builds one and makes the same calls with the same
    samples; the layout changes only the speed.

        learner = Learner(TrainerConfig(model="my-model"))
        learner.forward_backward(samples, lambda tokens: -tokens.scores)
        learner.optimizer_step()

    Args:
        critic: Give each token a value in place of its log-probability, and learn at
            `optimizer.critic_lr`. The head starts at zero, unless the model is a classifier.
        scorer: Be a sequence classifier, such as a reward model, with one score for a sample.
        frozen: Keep no gradients or optimizer, as for a reference or a teacher.
    """

    _engine: Engine | None = None

    def __init__(
        self,
        config: TrainerConfig,
        *,
        critic: bool = False,
        scorer: bool = False,
        frozen: bool = False,
    ) -> None:
        if critic and scorer:
            raise InputError("a Learner is a critic or a scorer, not both")
        join(config.layout)
        spec = together(lambda: find_policy(config, critic=critic, scorer=scorer))
        if critic and config.critic_model:
            spec = together(lambda: find_other_models(config, spec)["critic"])
        super().__init__(build_network(spec, config, frozen, critic=critic))

    def sample(
        self, requests: Sequence[Request], *, version: int | None = None
    ) -> list[Sequence[Answer]]:
        """Draw each request's answers. Every rank passes all the requests, and gets all answers.

        An answer depends only on its prompt, its seed and the weights. With `exact` that holds to
        the bit, and its `log_probs` are those of `forward` at that temperature. The answers carry
        `version`, which is `steps` by default.
        """
        network = self._network
        config = network.config
        if network.gives_values:
            raise InputError("a scorer or a critic gives values, so it cannot sample")
        if self._engine is None:
            settings = config.sampling if isinstance(config, RunConfig) else Sampling()
            tokenizer = together(lambda: load_tokenizer(network.spec))
            self._engine = make_engine(network, settings, tokenizer)
        with memory_explained(config, sampling=True):
            return self._engine.sample(requests, self.steps if version is None else version)

    def save_checkpoint(self, folder: str | Path) -> None:
        """Write the master weights, the optimizer's state and `steps`, to load at any layout."""
        network = trained_network_of(self)
        if network.has_gradients:
            raise InputError("a checkpoint holds no gradient; call optimizer_step first")
        checkpoint.save(Path(folder).expanduser(), {"policy": network}, self.steps)

    def load_checkpoint(self, folder: str | Path) -> None:
        """Go on from a checkpoint, with `steps` and the learning rate's schedule as they were."""
        network = trained_network_of(self)
        checkpoint.load(Path(folder).expanduser(), {"policy": network})
        network.has_gradients = False  # they belonged to the weights that are gone


def learner_for(spec: ModelSpec, config: TrainerConfig, *, frozen: bool = False) -> Learner:
    """A learner of a model that has been found and checked already."""
    return _learner_of(build_network(spec, config, frozen))


def critic_for(policy: Learner, spec: ModelSpec | None = None) -> Learner:
    """Of the policy's model by default. With LoRA it then uses the policy's frozen weights."""
    beside = network_of(policy)
    if spec is not None:
        return _learner_of(build_network(spec, beside.config, False, critic=True))
    return _learner_of(build_network(beside.spec, beside.config, False, critic=True, beside=beside))


def frozen_for(policy: Learner, spec: ModelSpec) -> Learner:
    """The frozen model `spec`. If that is the policy's own, it is the policy as the run began."""
    network = network_of(policy)
    beside = network if spec is network.spec else None
    return _learner_of(build_network(spec, network.config, True, beside=beside))


def _learner_of(network: Network) -> Learner:
    learner = object.__new__(Learner)  # its own constructor would look for the model again
    ShardedModel.__init__(learner, network)
    return learner
