//! Tests an instance's life cycle, from `init` to `destroy`.

use std::fs;

use nix::sys::signal::{Signal, kill};

use crate::seal;
use crate::support::{Instance, Workdir, assert_has, eventually, ip};

#[test]
fn an_instance_is_applied_verified_and_destroyed() {
    if !seal::enter() {
        return;
    }
    ip(
        "link add lan0 type veth peer name lan1\nlink set lan0 up\nlink set lan1 up\naddress add 203.0.113.1/25 dev lan0",
    );
    let Instance(workdir) = &Instance(Workdir::new());
    workdir.expect_exit("init --name shop", 0);
    let configure = |rest: &str| {
        fs::write(
            workdir.path("lever.yaml"),
            format!("name: shop\nbackend: qemu\ntree: workspace\naccel: tcg\n{rest}"),
        )
        .unwrap();
    };
    configure("");
    assert_has(
        &workdir.expect_exit("apply --dry-run", 0),
        &["would be created"],
    );
    assert_has(&workdir.expect_exit("verify", 3), &["the jail is absent"]);
    assert_has(
        &workdir.expect_exit("apply", 0),
        &["committed and verified"],
    );

    let again = workdir.json("apply", 0);
    assert!(again["guest_calls"].as_u64().unwrap() <= 2, "{again}");
    assert!(
        ["committed", "provisioned", "started", "broker_started"]
            .iter()
            .all(|key| again[key] == false),
        "{again}"
    );

    let script = "cat >from-stdin; id -un; echo \"<$SECRET>\"; exit 7";
    workdir
        .lever("exec -- sh -c")
        .arg(script)
        .env("SECRET", "x")
        .write_stdin("hello")
        .assert()
        .code(7)
        .stdout("lever\n<>\n");
    assert_eq!(
        fs::read_to_string(workdir.path("workspace/from-stdin")).unwrap(),
        "hello"
    );

    let routes = || {
        let listed = workdir.expect_exit("exec -- ip route show table all", 0);
        Vec::from_iter(
            listed
                .lines()
                .map(|route| route.split(" expires ").next().unwrap().to_owned()),
        )
    };
    let before = routes();
    let verified = workdir.json("verify", 0);
    let evidence = crate::verify::case(&verified, "live-host")["evidence"]
        .as_array()
        .unwrap();
    let mut denials = evidence
        .iter()
        .filter(|found| found["observed"] == "dropped")
        .peekable();
    assert!(
        denials.peek().is_some()
            && denials.all(|found| found["control"] == "a connection from the host arrived")
    );
    assert_eq!(routes(), before);

    let mut watch = workdir.start("verify --watch 1s");
    (0..2).for_each(|_| watch.wait_for("pass    live-key"));
    kill(watch.pid(), Signal::SIGINT).unwrap();
    assert_eq!(watch.finish(), Some(130));

    configure("manager: { allow_ports: [5432] }");
    assert_has(
        &workdir.expect_exit("verify", 1),
        &[
            "other-ports",
            "- -A LEVER_EGRESS -d 10.0.2.2/32 -p tcp -m tcp --dport 5432",
        ],
    );
    assert_has(
        &workdir.expect_exit("apply --dry-run", 0),
        &["would be rebuilt"],
    );
    assert_has(
        &workdir.expect_exit("exec -- true", 1),
        &["run `lever apply` first"],
    );
    assert_eq!(workdir.json("apply", 0)["committed"], true);

    ip("address flush dev lan0\naddress add 198.51.100.1/24 dev lan0");
    let status = workdir.json("status", 0);
    assert!(
        status["stale_prefixes"] == true && status["drift"] == serde_json::json!([]),
        "{status}"
    );
    assert_eq!(
        workdir.json("apply", 0)["policy"]["on_link"],
        serde_json::json!(["198.51.100.0/24"])
    );

    fs::write(
        workdir.path("other.yaml"),
        "{name: shop, backend: lima, tree: workspace}",
    )
    .unwrap();
    assert_has(
        &workdir.expect_exit("destroy other.yaml", 1),
        &["belongs to lever-shop on qemu"],
    );

    let qemu = crate::support::lock_holder(&workdir.path(".lever-state/vm/qemu.lock"));
    workdir.expect_exit("down", 0);
    eventually("QEMU has ended", || {
        !fs::exists(format!("/proc/{qemu}/ns/net")).unwrap_or(false)
    });
    assert!(
        !workdir.path(".lever-state").exists() && workdir.path("workspace/from-stdin").exists()
    );
    assert_eq!(workdir.json("status", 0)["machine"], "absent");
}
