"""Families of a user's: GLM-4.5 on the ready-made blocks, and some that break the rules."""

from rl_megatron.models import (
    Attention,
    Block,
    Family,
    GatedMLP,
    Head,
    Input,
    KVPages,
    Linear,
    Mixture,
    Model,
    Residual,
    RMSNorm,
    Rotary,
    Router,
    Sequential,
    WeightSpec,
)


class SigmoidRouter(Router):
    def __init__(self, name, config):
        experts, top_k = config.n_routed_experts, config.num_experts_per_tok
        super().__init__(f"{name}.weight", config.hidden_size, experts, top_k)
        self.choice_bias = WeightSpec(f"{name}.e_score_correction_bias", (experts,), trained=False)
        self.factor = config.routed_scaling_factor

    def probabilities(self, logits, ops):
        return 1 / (1 + (-logits).exp())

    def choose(self, logits, ops):
        return super().choose(self.probabilities(logits, ops) + ops.constant(self.choice_bias), ops)

    def weigh(self, logits, chosen, ops):
        scores = self.probabilities(logits, ops).gather(1, chosen)
        return self.factor * scores / ops.row_sum(scores)


class Sum(Block):
    def __init__(self, first, second):
        self.first, self.second = first, second

    def forward(self, x, ops):
        return self.first.forward(x, ops) + self.second.forward(x, ops)


def glm(config, norm=RMSNorm):
    width, inner, head_dim = config.hidden_size, config.moe_intermediate_size, config.head_dim
    pages = config.num_attention_heads, config.num_key_value_heads, head_dim

    def layer(name):
        def mlp(prefix, inward, outward, loaded=(None, None), **options):
            def linear(part, *shape, fused):
                return Linear(f"{prefix}.{part}_proj.weight", *shape, loaded_name=fused, **options)

            gate, up = (linear(x, width, inner, inward, fused=loaded[0]) for x in ("gate", "up"))
            down = linear("down", inner, width, outward, fused=loaded[1])
            return GatedMLP(gate, up, down, config.hidden_act)

        q, k, v = (
            Linear(f"{name}.self_attn.{part}_proj.weight", width, heads * head_dim, "column")
            for part, heads in zip("qkv", (pages[0], pages[1], pages[1]), strict=True)
        )
        output = Linear(f"{name}.self_attn.o_proj.weight", pages[0] * head_dim, width, "row")
        rotary = Rotary.from_config(config, head_dim, partial=True)
        owner = f"{name}.mlp.experts"
        fused = f"{owner}.gate_up_proj", f"{owner}.down_proj"
        experts = mlp(
            owner + ".{expert}", "expert", "expert", fused, experts=config.num_local_experts
        )
        mixture = Mixture(SigmoidRouter(f"{name}.mlp.gate", config), experts)
        return Sequential(
            Residual(
                norm(f"{name}.input_layernorm.weight", width, config.rms_norm_eps),
                Attention(q, k, v, output, KVPages(*pages), rotary=rotary),
            ),
            Residual(
                RMSNorm(f"{name}.post_attention_layernorm.weight", width, config.rms_norm_eps),
                Sum(mixture, mlp(f"{name}.mlp.shared_experts", "column", "row")),
            ),
        )

    last = RMSNorm("model.norm.weight", width, config.rms_norm_eps)
    return Model(
        Input("model.embed_tokens.weight", config.vocab_size, width),
        [layer(f"model.layers.{at}") for at in range(config.num_hidden_layers)],
        Head(last, "lm_head.weight", tied=config.tie_word_embeddings),
        context_length=config.max_position_embeddings,
    )


def family(build):
    only = dict.fromkeys(("n_group", "topk_group", "n_shared_experts", "norm_topk_prob"), (1,))
    only |= dict.fromkeys(("first_k_dense_replace", "attention_bias", "use_qk_norm"), (0,))
    ignored = ["intermediate_size"]  # of the dense layers, of which there are none
    return Family("glm4_moe", "Glm4MoeForCausalLM", build=build, only=only, ignored_keys=ignored)


class PlainTorchNorm(RMSNorm):
    def forward(self, x, ops):
        return x * ops.constant(self.gain)


class LeakyNorm(RMSNorm):
    """It lets a token see the others of its micro-batch."""

    def forward(self, x, ops):
        return super().forward(x + 0.1 * x.mean(0), ops)


def with_a_layer_twice(config):
    model = glm(config)
    model.layers[0] = Sequential(model.layers[0], model.layers[0])
    return model


def with_a_shared_layer(config):
    model = glm(config)
    model.layers.append(model.layers[0])
    return model


GLM = family(glm)
STRAY = family(lambda config: glm(config, PlainTorchNorm))
LEAKY = family(lambda config: glm(config, LeakyNorm))
TWICE = family(with_a_layer_twice)
SHARED = family(with_a_shared_layer)
