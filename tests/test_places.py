from runnerd import places


def test_a_user_with_no_runtime_folder_has_a_socket_in_their_state(monkeypatch, tmp_path):
    monkeypatch.delenv("XDG_RUNTIME_DIR")
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    monkeypatch.setattr(places, "SYSTEM_SOCKET", f"{tmp_path}/system/runnerd.sock")
    assert places.daemon_socket() == f"{tmp_path}/state/runnerd/runnerd.sock"
    (tmp_path / "system").mkdir()
    assert places.daemon_socket() == places.SYSTEM_SOCKET
