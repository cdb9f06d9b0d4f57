//! Tests an instance against everyday events, such as Ctrl-C, host sleep and config typos.

use std::fs;
use std::net::UdpSocket;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal::{SIGCONT, SIGINT, SIGKILL, SIGSTOP, SIGTERM};
use nix::sys::signal::kill;

use crate::seal;
use crate::support::{
    Instance, LIMIT, Workdir, assert_has, eventually, is_alive, lock_holder, run_checks,
};

const SET_CLOCK_BACK: &str = "date -s '60 hours ago'";

#[test]
#[ignore = "boots a guest"]
fn an_instance_copes_with_everyday_events() {
    if !seal::enter() {
        return;
    }
    let Instance(workdir) = &Instance::emulated();
    run_checks(&[
        ("interrupted boot", &|| {
            an_interrupted_boot_is_reported_as_booting(workdir)
        }),
        ("name servers", &|| a_dead_name_server_is_skipped(workdir)),
        ("stuck network", &|| {
            a_stuck_network_process_is_replaced(workdir)
        }),
        ("clock", &|| apply_sets_the_clock(workdir)),
        ("sleep", &|| {
            the_broker_sets_the_clock_after_a_sleep(workdir)
        }),
        ("exit code", &|| {
            _ = workdir
                .lever("exec -- sh -c")
                .arg("kill -9 $$")
                .assert()
                .code(137)
                .stderr("")
        }),
        ("signal", &|| a_signal_to_exec_ends_the_command(workdir)),
        ("new key", &|| apply_takes_a_new_key(workdir)),
        ("typo", &|| status_works_after_a_typo(workdir)),
        ("false record", &|| {
            a_false_machine_record_hides_no_drift(workdir)
        }),
        ("concurrent checks", &|| {
            concurrent_commands_all_check_the_vm(workdir)
        }),
        ("deleted state", &|| {
            destroy_ends_a_jail_whose_state_was_deleted(workdir)
        }),
    ]);
}

fn an_interrupted_boot_is_reported_as_booting(workdir: &Workdir) {
    // The network process stays in this mount namespace, and the name server check needs that.
    let mut apply = with_two_name_servers(workdir, "apply").spawn().unwrap();
    eventually("QEMU has started", || {
        workdir.path(".lever-state/vm/ssh.config").exists()
    });
    kill(nix::unistd::Pid::from_raw(apply.id().cast_signed()), SIGINT).unwrap();
    assert_eq!(apply.wait().unwrap().code(), Some(130));
    assert_has(
        &workdir.expect_exit("status", 0),
        &["booting", "run `lever apply`"],
    );
}

/// Builds a `lever` command that sees two name servers in `/etc/resolv.conf`. The first server
/// never answers.
fn with_two_name_servers(workdir: &Workdir, command: &str) -> Command {
    fs::write(
        workdir.path("resolv.conf"),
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
        .current_dir(workdir.path(""))
        .envs(workdir.env.clone());
    unshare
}

fn a_dead_name_server_is_skipped(workdir: &Workdir) {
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
    assert_cmd::Command::from_std(with_two_name_servers(workdir, "apply"))
        .timeout(LIMIT)
        .assert()
        .success();
    let look_up = "for _ in 1 2 3; do getent ahostsv4 shop.example && exit; done; exit 1";
    assert_has(&workdir.in_guest(look_up), &["192.0.2.77"]);
}

/// While the process is stopped, the guest fills the link, so QEMU is left holding a frame.
fn a_stuck_network_process_is_replaced(workdir: &Workdir) {
    let boot = || workdir.in_guest("cat /proc/sys/kernel/random/boot_id");
    let before = boot();
    workdir.as_guest_root(
        "setsid timeout 6 bash -c 'while :; do dd if=/dev/zero bs=60000 count=200 >/dev/udp/10.0.2.3/53; done' \
         </dev/null >/dev/null 2>&1 &",
    );
    let process = lock_holder(&workdir.path(".lever-state/vm/network.lock"));
    kill(process, SIGSTOP).unwrap();
    std::thread::sleep(Duration::from_secs(6));
    kill(process, SIGKILL).unwrap();
    eventually("the process has died", || !is_alive(process));

    assert_eq!(workdir.json("status", 0)["host_firewall"], "dead");
    assert_has(
        &workdir.expect_exit("exec -- true", 1),
        &["no network", "run `lever apply`"],
    );
    assert_has(
        &workdir.expect_exit("apply", 0),
        &["already running", "filtered on the host, verified"],
    );
    assert_eq!(boot(), before);
}

fn clock_is_right(workdir: &Workdir) -> bool {
    let guest: i64 = workdir.as_guest_root("date +%s").trim().parse().unwrap();
    guest.abs_diff(jiff::Timestamp::now().as_second()) < 600
}

fn apply_sets_the_clock(workdir: &Workdir) {
    workdir.as_guest_root(SET_CLOCK_BACK);
    assert!(!clock_is_right(workdir));
    workdir.expect_exit("apply", 0);
    assert!(clock_is_right(workdir));
}

fn the_broker_sets_the_clock_after_a_sleep(workdir: &Workdir) {
    let broker = lock_holder(&workdir.path(".lever-state/broker-process.lock"));
    kill(broker, SIGSTOP).unwrap();
    workdir.as_guest_root(SET_CLOCK_BACK);
    std::thread::sleep(Duration::from_secs(12));
    kill(broker, SIGCONT).unwrap();
    eventually("the clock is right", || clock_is_right(workdir));
}

fn a_signal_to_exec_ends_the_command(workdir: &Workdir) {
    let runs = || {
        workdir
            .as_guest_root("cat /proc/[0-9]*/comm 2>/dev/null || true")
            .lines()
            .any(|name| name == "sleep")
    };
    let mut exec = workdir.start("exec -- env -i sleep 777");
    eventually("the command runs", runs);
    kill(exec.pid(), SIGTERM).unwrap();
    assert_eq!(
        (exec.child.wait().unwrap().code(), runs()),
        (Some(143), false)
    );
}

fn apply_takes_a_new_key(workdir: &Workdir) {
    let config = fs::read_to_string(workdir.path("lever.yaml")).unwrap();
    fs::write(
        workdir.path("lever.yaml"),
        config + "broker: { api_key_file: key }\n",
    )
    .unwrap();
    let apply_with = |key: &str| {
        fs::write(workdir.path("key"), key).unwrap();
        fs::set_permissions(workdir.path("key"), fs::Permissions::from_mode(0o600)).unwrap();
        workdir.json("apply", 0)["broker_started"] == true
    };
    assert_eq!(
        ["sk-fake-one", "sk-fake-one", "sk-fake-two"].map(apply_with),
        [true, false, true]
    );
}

fn status_works_after_a_typo(workdir: &Workdir) {
    let config = fs::read_to_string(workdir.path("lever.yaml")).unwrap();
    fs::write(
        workdir.path("lever.yaml"),
        format!("{config}egres: closed\n"),
    )
    .unwrap();
    let output = workdir.lever("status").output().unwrap();
    fs::write(workdir.path("lever.yaml"), config).unwrap();
    assert_has(
        &String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        &["open, verified", "egres"],
    );
}

/// Changes the config, and edits `machine.json` to claim that the VM already matches it.
fn a_false_machine_record_hides_no_drift(workdir: &Workdir) {
    let (config_path, record_path) = (
        workdir.path("lever.yaml"),
        workdir.path(".lever-state/vm/machine.json"),
    );
    let config = fs::read_to_string(&config_path).unwrap();
    let record = fs::read_to_string(&record_path).unwrap();
    let owner = workdir.path("workspace").metadata().unwrap();
    fs::create_dir(workdir.path("other")).unwrap();
    std::os::unix::fs::chown(workdir.path("other"), Some(owner.uid()), Some(owner.gid())).unwrap();

    let mut false_record: serde_json::Value = serde_json::from_str(&record).unwrap();
    false_record["hardware"]["kvm"] = true.into();
    false_record["tree"] = workdir.path("other").to_str().into();
    fs::write(&record_path, false_record.to_string()).unwrap();
    let changed = config
        .replace("accel: tcg\n", "")
        .replace("tree: workspace", "tree: other");
    fs::write(&config_path, changed).unwrap();
    let apply = workdir.lever("apply").assert();

    // Restore both files before asserting, because later checks use this VM.
    fs::write(&config_path, config).unwrap();
    fs::write(&record_path, record).unwrap();
    let mounts = format!(
        "tree: the running machine mounts {};",
        workdir.path("workspace").display()
    );
    assert_has(
        &String::from_utf8_lossy(&apply.code(1).get_output().stderr),
        &[&mounts, "accel: the running machine is emulated"],
    );
    workdir.expect_exit("apply", 0);
}

/// QEMU serves one monitor connection at a time, so these commands have to queue.
fn concurrent_commands_all_check_the_vm(workdir: &Workdir) {
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_has(&workdir.expect_exit("status", 0), &["open, verified"]));
        }
    });
}

fn destroy_ends_a_jail_whose_state_was_deleted(workdir: &Workdir) {
    let processes = ["vm/qemu.lock", "broker-process.lock"]
        .map(|lock| lock_holder(&workdir.path(".lever-state").join(lock)));
    eventually("the state is deleted", || {
        fs::remove_dir_all(workdir.path(".lever-state")).is_ok()
    });
    workdir.expect_exit("destroy", 0);
    let survivors = Vec::from_iter(processes.into_iter().filter(|&process| is_alive(process)));
    survivors
        .iter()
        .for_each(|&process| _ = kill(process, SIGTERM));
    assert_eq!(survivors, []);
}
