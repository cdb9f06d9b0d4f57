//! What happens to an instance in ordinary life.

use std::fs;
use std::net::UdpSocket;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal::{SIGCONT, SIGINT, SIGSTOP, SIGTERM};
use nix::sys::signal::kill;

use crate::seal;
use crate::support::{Desk, Instance, LIMIT, assert_has, each_of, eventually, holder, is_alive};

const SET_CLOCK_BACK: &str = "date -s '60 hours ago'";

#[test]
#[ignore = "boots a guest"]
fn an_instance_copes_with_ordinary_life() {
    if !seal::enter() {
        return;
    }
    let Instance(desk) = &Instance::emulated();
    each_of(&[
        ("interrupted boot", &|| {
            an_interrupted_boot_is_called_a_boot(desk)
        }),
        ("name servers", &|| a_dead_name_server_is_passed_over(desk)),
        ("clock", &|| apply_sets_the_clock(desk)),
        ("sleep", &|| the_broker_sets_the_clock_after_a_sleep(desk)),
        ("exit code", &|| {
            _ = desk
                .lever("exec -- sh -c")
                .arg("kill -9 $$")
                .assert()
                .code(137)
                .stderr("")
        }),
        ("signal", &|| a_signal_to_exec_ends_the_command(desk)),
        ("new key", &|| apply_takes_a_new_key(desk)),
        ("typo", &|| status_works_after_a_typo(desk)),
        ("false record", &|| {
            a_false_machine_record_hides_no_drift(desk)
        }),
        ("concurrent checks", &|| {
            concurrent_commands_all_check_the_vm(desk)
        }),
        ("deleted state", &|| {
            destroy_ends_a_jail_whose_state_was_deleted(desk)
        }),
    ]);
}

fn an_interrupted_boot_is_called_a_boot(desk: &Desk) {
    // QEMU reads the name servers from the file that it was started with.
    let mut apply = with_two_name_servers(desk, "apply").spawn().unwrap();
    eventually("QEMU has started", || {
        desk.path(".lever-state/vm/ssh.config").exists()
    });
    kill(nix::unistd::Pid::from_raw(apply.id().cast_signed()), SIGINT).unwrap();
    assert_eq!(apply.wait().unwrap().code(), Some(130));
    assert_has(&desk.says("status", 0), &["booting", "run `lever apply`"]);
}

/// Nothing answers at the first.
fn with_two_name_servers(desk: &Desk, command: &str) -> Command {
    fs::write(
        desk.path("resolv.conf"),
        "nameserver 127.0.0.2\nnameserver 127.0.0.1\n",
    )
    .unwrap();
    let mut unshare = Command::new("unshare");
    unshare.args([
        "--mount",
        "sh",
        "-c",
        r#"mount --bind resolv.conf /etc/resolv.conf && exec "$@""#,
        "sh",
    ]);
    unshare
        .args([env!("CARGO_BIN_EXE_lever"), command])
        .current_dir(desk.path(""))
        .envs(desk.env.clone());
    unshare
}

fn a_dead_name_server_is_passed_over(desk: &Desk) {
    let server = UdpSocket::bind("127.0.0.1:53").unwrap();
    std::thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((_, client)) = server.recv_from(&mut query) {
            let end = 12 + query[12..].iter().position(|&byte| byte == 0).unwrap() + 5;
            let answer = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4, 192, 0, 2, 77];
            let header = [query[0], query[1], 0x81, 0x80, 0, 1, 0, 1, 0, 0, 0, 0];
            server
                .send_to(&[&header, &query[12..end], &answer].concat(), client)
                .unwrap();
        }
    });
    assert_cmd::Command::from_std(with_two_name_servers(desk, "apply"))
        .timeout(LIMIT)
        .assert()
        .success();
    let look_up = "for _ in 1 2 3; do getent ahostsv4 shop.example && exit; done; exit 1";
    assert_has(&desk.in_guest(look_up), &["192.0.2.77"]);
}

fn clock_is_right(desk: &Desk) -> bool {
    let guest: i64 = desk.as_guest_root("date +%s").trim().parse().unwrap();
    guest.abs_diff(jiff::Timestamp::now().as_second()) < 600
}

fn apply_sets_the_clock(desk: &Desk) {
    desk.as_guest_root(SET_CLOCK_BACK);
    assert!(!clock_is_right(desk));
    desk.says("apply", 0);
    assert!(clock_is_right(desk));
}

fn the_broker_sets_the_clock_after_a_sleep(desk: &Desk) {
    let broker = holder(&desk.path(".lever-state/broker-process.lock"));
    kill(broker, SIGSTOP).unwrap();
    desk.as_guest_root(SET_CLOCK_BACK);
    std::thread::sleep(Duration::from_secs(12));
    kill(broker, SIGCONT).unwrap();
    eventually("the clock is right", || clock_is_right(desk));
}

fn a_signal_to_exec_ends_the_command(desk: &Desk) {
    let runs = || {
        desk.as_guest_root("cat /proc/[0-9]*/comm 2>/dev/null || true")
            .lines()
            .any(|name| name == "sleep")
    };
    let mut exec = desk.start("exec -- env -i sleep 777");
    eventually("the command runs", runs);
    kill(exec.pid(), SIGTERM).unwrap();
    assert_eq!(
        (exec.child.wait().unwrap().code(), runs()),
        (Some(143), false)
    );
}

fn apply_takes_a_new_key(desk: &Desk) {
    let config = fs::read_to_string(desk.path("lever.yaml")).unwrap();
    fs::write(
        desk.path("lever.yaml"),
        config + "broker: { api_key_file: key }\n",
    )
    .unwrap();
    let apply_with = |key: &str| {
        fs::write(desk.path("key"), key).unwrap();
        fs::set_permissions(desk.path("key"), fs::Permissions::from_mode(0o600)).unwrap();
        desk.json("apply", 0)["broker_started"] == true
    };
    assert_eq!(
        ["sk-fake-one", "sk-fake-one", "sk-fake-two"].map(apply_with),
        [true, false, true]
    );
}

fn status_works_after_a_typo(desk: &Desk) {
    let config = fs::read_to_string(desk.path("lever.yaml")).unwrap();
    fs::write(desk.path("lever.yaml"), format!("{config}egres: closed\n")).unwrap();
    let said = desk.lever("status").output().unwrap();
    fs::write(desk.path("lever.yaml"), config).unwrap();
    assert_has(
        &String::from_utf8([said.stdout, said.stderr].concat()).unwrap(),
        &["open, verified", "egres"],
    );
}

/// Changes the config, and edits `machine.json` to claim that the VM already matches it.
fn a_false_machine_record_hides_no_drift(desk: &Desk) {
    let (config_path, record_path) = (
        desk.path("lever.yaml"),
        desk.path(".lever-state/vm/machine.json"),
    );
    let config = fs::read_to_string(&config_path).unwrap();
    let record = fs::read_to_string(&record_path).unwrap();
    let owner = desk.path("workspace").metadata().unwrap();
    fs::create_dir(desk.path("other")).unwrap();
    std::os::unix::fs::chown(desk.path("other"), Some(owner.uid()), Some(owner.gid())).unwrap();

    let mut false_record: serde_json::Value = serde_json::from_str(&record).unwrap();
    false_record["hardware"]["kvm"] = true.into();
    false_record["tree"] = desk.path("other").to_str().into();
    fs::write(&record_path, false_record.to_string()).unwrap();
    let changed = config
        .replace("accel: tcg\n", "")
        .replace("tree: workspace", "tree: other");
    fs::write(&config_path, changed).unwrap();
    let apply = desk.lever("apply").assert();

    // Restore both files before asserting, because later checks use this VM.
    fs::write(&config_path, config).unwrap();
    fs::write(&record_path, record).unwrap();
    let mounts = format!(
        "tree: the running machine mounts {};",
        desk.path("workspace").display()
    );
    assert_has(
        &String::from_utf8_lossy(&apply.code(1).get_output().stderr),
        &[&mounts, "accel: the running machine is emulated"],
    );
    desk.says("apply", 0);
}

/// QEMU serves one monitor connection at a time, so these commands have to queue.
fn concurrent_commands_all_check_the_vm(desk: &Desk) {
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_has(&desk.says("status", 0), &["open, verified"]));
        }
    });
}

fn destroy_ends_a_jail_whose_state_was_deleted(desk: &Desk) {
    let processes = ["vm/qemu.lock", "broker-process.lock"]
        .map(|lock| holder(&desk.path(".lever-state").join(lock)));
    eventually("the state is deleted", || {
        fs::remove_dir_all(desk.path(".lever-state")).is_ok()
    });
    desk.says("destroy", 0);
    let survivors = Vec::from_iter(processes.into_iter().filter(|&process| is_alive(process)));
    survivors
        .iter()
        .for_each(|&process| _ = kill(process, SIGTERM));
    assert_eq!(survivors, []);
}
