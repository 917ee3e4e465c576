"""Lists the bank files in ComfyUI's directories, and chooses the path of a new one."""

from pathlib import Path

import folder_paths

MODEL_CATEGORY = "temporal_id_banks"

folder_paths.add_model_folder_path(
    MODEL_CATEGORY, str(Path(folder_paths.models_dir, "temporal_id", "banks"))
)


def _get_output_directory() -> Path:
    return Path(folder_paths.get_output_directory(), "banks")


def list_bank_files() -> dict[str, Path]:
    """Return the files by a name that is the same on every platform."""
    roots = [("", Path(root)) for root in reversed(folder_paths.get_folder_paths(MODEL_CATEGORY))]
    roots.append(("output/", _get_output_directory()))
    # `web/load_bank.js` uploads to this directory.
    roots.append(("input/", Path(folder_paths.get_input_directory(), "banks")))
    return {
        prefix + file.relative_to(root).as_posix(): file
        for prefix, root in roots
        for file in sorted(root.rglob("*.safetensors"))
    }


def create_bank_path(prefix: str) -> tuple[Path, dict[str, str]]:
    """Return an unused numbered path, and its parameters for ComfyUI's /view route."""
    # This refuses a prefix that leaves the directory.
    directory, stem, number, *_ = folder_paths.get_save_image_path(
        prefix or "character", str(_get_output_directory())
    )
    path = Path(directory, f"{stem}_{number:05}_.safetensors")
    subfolder = path.parent.relative_to(_get_output_directory().parent).as_posix()
    return path, {"filename": path.name, "subfolder": subfolder, "type": "output"}
