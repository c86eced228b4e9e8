import pytest

from fitcheck.sources.gpus import all_gpus, choose_gpu, find_gpu


@pytest.mark.parametrize(
    ("name", "key"),
    [("4090", "rtx-4090"), ("H100", "h100-sxm"), ("a100-80", "a100-80-sxm"), ("NVIDIA A100-SXM4-40GB", "a100-40-sxm")],
)
def test_short_forms_and_device_names(name, key):
    assert find_gpu(name).key == key


def test_every_name_in_the_table_leads_to_a_card_of_that_size():
    for gpu in all_gpus().values():
        assert {find_gpu(name).key for name in (gpu.key, gpu.name, *gpu.aliases)} == {gpu.key}


def test_capacity_is_what_cuda_reports():
    assert find_gpu("l4").capacity_mib / 1024 == pytest.approx(22.0, abs=0.1)


def test_the_users_table_adds_and_overrides(config_folder, cli):
    text = "[t4]\ncapacity_mib = 15000\n[Mine]\ncapacity_mib = 1000\ncompute_capability = 8.6\n"
    (config_folder / "gpus.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    listed = {gpu["key"]: gpu for gpu in cli("gpus --json").json["gpus"]}
    assert (listed["t4"]["capacity_mib"], listed["t4"]["name"]) == (15000, "Tesla T4")
    assert listed["mine"]["compute_capability"] == "8.6"


@pytest.mark.parametrize(
    ("text", "cause"),
    [("[mine]\ncapacity_mib = 5", "compute_capability is missing"), ("[t4", "TOML"), ("schema_version = 2", "newer")],
)
def test_a_bad_table_is_named(text, cause, config_folder, cli):
    (config_folder / "gpus.toml").write_text(text)
    cli("gpus").refused(cause)


def test_the_local_card_is_the_default(tmp_path, monkeypatch):
    assert choose_gpu(None)[1] == "default"
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Tesla T4, 15360, 7.5'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("FITCHECK_VISIBLE_DEVICES", "0")
    assert choose_gpu(None) == (find_gpu("t4"), "detected")
