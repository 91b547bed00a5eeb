"""Applies compose/kubernetes, with the check's image, sizes and components."""

import argparse
import json
import os
import secrets
import tempfile
from pathlib import Path

from deployment.checking import Json
from deployment.kubernetes.namespace import Namespace

MANIFESTS = Path(__file__).resolve().parents[3] / "compose/kubernetes"


def component(name: str) -> Path:
    for folder in (MANIFESTS / name, Path(name)):
        if (folder / "kustomization.yaml").is_file():
            return folder.resolve()
    raise argparse.ArgumentTypeError(f"{name} has no kustomization.yaml")


def deploy(namespace: Namespace, args: argparse.Namespace) -> None:
    """Applies the manifests, with one prefill node, to which every prompt then goes."""
    token = secrets.token_hex(32)
    namespace.kubectl(
        "create", "secret", "generic", "kvrelay", f"--from-literal=mesh-token={token}"
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        (folder / "kustomization.yaml").write_text(json.dumps(kustomization(args, folder)))
        namespace.kubectl("apply", f"--kustomize={folder}")


def kustomization(args: argparse.Namespace, folder: Path) -> Json:
    settings = ["KVRELAY_DISAGGREGATE=always"]
    if args.model:
        settings.append(f"KVRELAY_MODEL={args.model}")
    sizes = {"cpu": args.cpus, "memory": args.memory}
    resizing = [
        {"op": "add", "path": f"/spec/template/spec/containers/0/resources/{kind}/{name}"}
        | {"value": str(size)}
        for kind in ("requests", "limits")
        for name, size in sizes.items()
        if size
    ]
    nodes = {"kind": "Deployment", "name": "kvrelay-(prefill|decode|embed|rerank)"}
    return {
        "resources": [os.path.relpath(MANIFESTS / "base", folder)],  # it takes no absolute path
        "components": [os.path.relpath(each, folder) for each in args.component],
        "images": [{"name": "kvrelay", "newName": args.image}],
        "replicas": [{"name": "kvrelay-prefill", "count": 1}],
        "configMapGenerator": [{"name": "kvrelay", "behavior": "merge", "literals": settings}],
        "patches": [{"target": nodes, "patch": json.dumps(resizing)}] if resizing else [],
    }
