"""Which of the engines' modules run. As a script, it unpacks them from their pinned wheels."""

import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

FOLDER = "serving_engines"
_VLLM_MOE = "vllm.model_executor.layers.fused_moe"
MODULES = {
    "vllm.distributed.device_communicators.all2all",
    "vllm.distributed.device_communicators.base_device_communicator",
    "vllm.distributed.utils",
    "vllm.envs",
    "vllm.forward_context",
    f"{_VLLM_MOE}.activation",
    f"{_VLLM_MOE}.all2all_utils",
    f"{_VLLM_MOE}.config",
    f"{_VLLM_MOE}.modular_kernel",
    f"{_VLLM_MOE}.prepare_finalize.deepep_ht",
    f"{_VLLM_MOE}.prepare_finalize.deepep_ll",
    f"{_VLLM_MOE}.prepare_finalize.deepep_v2",
    f"{_VLLM_MOE}.topk_weight_and_reduce",
    f"{_VLLM_MOE}.utils",
    "vllm.model_executor.layers.quantization.utils.ocp_mx_utils",
    "vllm.model_executor.layers.quantization.utils.quant_utils",
    "vllm.scalar_type",
    "vllm.utils.import_utils",
    "vllm.utils.math_utils",
    "vllm.utils.torch_utils",
    "vllm.v1.worker.sentinel.eplb_redistribute",
    "vllm.v1.worker.sentinel.gpu_worker_sentinel",
    "vllm.v1.worker.ubatching",
    "vllm.v1.worker.workspace",
    "sglang.srt.batch_overlap.single_batch_overlap",
    "sglang.srt.batch_overlap.two_batch_overlap",
    "sglang.srt.environ",
    "sglang.srt.layers.moe.token_dispatcher.base",
    "sglang.srt.layers.moe.token_dispatcher.deepep",
    "sglang.srt.layers.moe.token_dispatcher.deepep_v2",
    "sglang.srt.layers.moe.utils",
    "sglang.srt.model_executor.runner_utils.deepep_adapter",
}


def find():
    """The folder of unpacked modules on the import path, or None."""
    return next(filter(Path.is_dir, (Path(entry, FOLDER) for entry in sys.path)), None)


def file_of(module):
    return module.replace(".", "/") + ".py"


def unpack(target):
    constraints = Path(__file__).parents[3] / "constraints.txt"
    shutil.rmtree(target, ignore_errors=True)
    with tempfile.TemporaryDirectory() as wheels:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        # Only their Python is used, so the same wheels serve every machine.
        kind = ["--python-version=3.11", *(f"--platform=manylinux_2_{n}_x86_64" for n in (28, 34))]
        places = [f"--constraint={constraints}", f"--dest={wheels}"]
        subprocess.run([*pip, *kind, *places, "vllm", "sglang"], check=True)
        for wheel in Path(wheels).iterdir():
            engine = wheel.name.partition("-")[0]
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(target, [file_of(m) for m in MODULES if m.startswith(engine)])


if __name__ == "__main__" and sys.version_info >= (3, 11):  # Neither engine runs on an older one.
    unpack(Path(sysconfig.get_path("purelib"), FOLDER))
