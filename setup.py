from pathlib import Path

from setuptools import find_packages, setup

README = Path(__file__).with_name("README.md")
LINUX = "; sys_platform == 'linux'"
# The ranges are those of modeling/ops/backends.py. These three are compiled against the installed torch.
KERNELS = {
    "mamba": ["mamba-ssm>=2.3,<2.4", "causal-conv1d>=1.7,<1.8"],
    "flash": ["flash-attn>=2.8,<2.9"],
}
# uvicorn finds httptools by itself, and then sends a chunk in a fraction of the time.
SERVE = ["fastapi>=0.115", "httptools", "llguidance>=1.9,<2", "prometheus-client", "pydantic>=2.7", "uvicorn>=0.30"]
RAY = ["ray[data,serve]>=2.61,<3"]
CPU = ["numba>=0.68,<1"]
EVAL = ["lm-eval[api]>=0.4.13,<0.5"]

setup(
    name="hybridlm",
    version="0.1.0",
    description="Phi-4-mini-flash, Jamba, Nemotron-H, Kimi Linear and PLaMo 2 for transformers",
    long_description=README.read_text(encoding="utf-8") if README.exists() else "",
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    license_files=["LICENSE"],
    python_requires=">=3.10",
    packages=find_packages(include=["hybridlm", "modeling", "modeling.*", "hub_upload"]),
    install_requires=[
        "torch>=2.11",
        "transformers>=5.17,<6",
        "accelerate>=1.10",
        "filelock",
        "gguf>=0.19",
        "numpy",
        f"fla-core>=0.6.2,<0.7{LINUX}",  # pure Python; it runs on the Triton that comes with a CUDA torch
    ],
    extras_require={
        **KERNELS,
        "kernels": [requirement for group in KERNELS.values() for requirement in group],
        "cpu": CPU,
        "serve": SERVE,
        "ray": [*SERVE, *RAY],
        "eval": EVAL,
        "test": [
            *CPU,
            *SERVE,
            *RAY,
            *EVAL,
            f"triton>=3.5,<3.10{LINUX}",
            "numpy<2.4",  # for Triton's interpreter
            "anthropic",
            "bitsandbytes",
            "compressed-tensors",
            "jsonschema",
            "matplotlib",
            "mypy",
            "openai",
            "openai-agents",
            "parameterized",
            "peft",
            "pytest",
            "pytest-xdist",
            "ruff",
            "setuptools>=70.1",
            "tiktoken",
            "trl",
        ],
    },
    entry_points={"console_scripts": ["hybridlm = hub_upload.cli:main"]},
)
