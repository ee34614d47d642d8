"""What a kernel does for the model. docs/operators.md says what each operator holds."""

from gpuprobe.model.step_fields import Named


class Operator(Named):
    """These numbers are part of the recording format."""

    UNASSIGNED = 0
    EMBEDDING = 1
    NORM = 2
    QKV_PROJ = 3
    ROPE = 4
    KV_WRITE = 5
    ATTENTION = 6
    O_PROJ = 7
    GATE_UP_PROJ = 8
    ACTIVATION = 9
    DOWN_PROJ = 10
    ROUTER = 11  # its matrix product alone; choosing and moving tokens is under EXPERTS
    EXPERTS = 12
    SHARED_EXPERTS = 13
    LM_HEAD = 14
    SAMPLER = 15
    # Multi-head latent attention.
    QKV_A_PROJ = 16  # down to the latents of Q and KV
    Q_B_PROJ = 17
    KV_B_PROJ = 18  # in decode, the two absorbed products around attention
    INDEXER = 19
    # Linear attention and state-space layers.
    LINEAR_IN_PROJ = 20
    LINEAR_CONV = 21
    LINEAR_ATTENTION = 22
    LINEAR_OUT_PROJ = 23
