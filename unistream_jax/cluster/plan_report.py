"""A plan as text."""

from unistream_jax.cluster.plan import Plan, StagePlan


def describe(plan: Plan) -> str:
    mesh = " x ".join(f"{axis} {size}" for axis, size in plan.mesh.items())
    seconds = sum(stage.steps * stage.seconds_per_step for stage in plan.stages)
    return "\n\n".join(
        [
            f"{plan.hardware}: {plan.hosts} host(s), mesh {mesh}, "
            f"{_bytes(plan.usable_bytes)} usable on each device",
            *(_stage(stage, plan) for stage in plan.stages),
            f"All training: {_duration(seconds)} at {plan.mfu:.0%} MFU, without encoding the audio",
        ]
    )


def _stage(stage: StagePlan, plan: Plan) -> str:
    lines = [
        f"{stage.name}: {stage.trained_parameters:,} trained parameters, "
        f"{stage.fixed_parameters:,} fixed",
        f"  {'large arrays':<52}{'shape':<22}{'split over':<20}on a device",
    ]
    for array in stage.arrays:
        shape, axes = " x ".join(map(str, array.shape)), ", ".join(a or "-" for a in array.axes)
        lines.append(f"    {array.name:<50}{shape:<22}{axes:<20}{_bytes(array.device_bytes):>11}")
    lines.append(f"  memory per device: about {_bytes(sum(stage.memory.values()))}")
    lines += [f"    {use:<28}{_bytes(size):>10}" for use, size in stage.memory.items() if size]
    lines.append(
        f"  {stage.flops_per_step:.2e} FLOPs per step; at {plan.mfu:.0%} MFU, "
        f"{stage.seconds_per_step:.3g} s a step and "
        f"{_duration(stage.steps * stage.seconds_per_step)} for {stage.steps:,} steps"
    )
    return "\n".join(lines)


def _bytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e8 else f"{size / 1e6:.2f} MB"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
