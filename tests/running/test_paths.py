from fitcheck.nullgpu import paths


def test_an_installed_fitcheck_is_neither_a_library_nor_the_user_s(monkeypatch):
    monkeypatch.setattr(paths, "OWN_FOLDER", "/tool/lib/site-packages/fitcheck/")
    own = "/tool/lib/site-packages/fitcheck/nullgpu/calls.py"
    assert (paths.is_installed(own), paths.is_users(own)) == (False, False)
    assert paths.is_installed("/tool/lib/site-packages/transformers/trainer.py")
