//! Tests the keys that set up agents, and two jails of one user.

use super::User;
use crate::seal;
use crate::support::{assert_has, run_checks};

const CONFIG: &str = ".local/state/lever/jails/shop/lever.yaml";
const MANAGER: &str = "  command: [sh, -c, 'echo hello from $LEVER_AGENT; exec sleep 9999']
  env: { COLOUR: dark blue, PORT: 3000 }
  setup: echo $COLOUR >>~/setups
  model: opus
  instructions_file: rules.md
  resources: { memory: 600MiB, cpu: 500m }";
const WORKERS: &str = "  max_running_workers: 1
workers: [{ name: one, dir: src/1 }, { name: two, dir: src/2 }]";

#[test]
#[ignore = "takes minutes; run `make test-run-all`"]
fn agents_get_their_settings_and_two_jails_run_at_once() {
    if !seal::enter() {
        return;
    }
    let user = &User::new();
    user.make_repository("shop", 2);
    user.sh("shop", "EDITOR=true lever config edit");
    let path = user.path(CONFIG);
    let edit = |old: &str, new: &str| {
        let text = std::fs::read_to_string(&path).unwrap();
        assert!(text.contains(old));
        std::fs::write(&path, text.replace(old, new)).unwrap();
    };
    edit("  #model: opus", MANAGER);
    edit(
        "admin_port: 21401",
        &format!("admin_port: 21401\n{WORKERS}"),
    );
    std::fs::write(path.with_file_name("rules.md"), "Be brief.").unwrap();
    let _taken = std::net::TcpListener::bind("127.0.0.1:21400").unwrap();
    user.sh("shop", "lever run --accel tcg -- true");
    let in_worker = |script: &str| {
        user.sh(
            "shop",
            &format!("lever exec --agent one -- sh -ec '{script}'"),
        )
    };

    run_checks(&[
        ("env, model and instructions", &|| {
            let printed = user.in_jail(
                "shop",
                "echo $COLOUR $PORT $ANTHROPIC_MODEL; cat ~/.claude/CLAUDE.md",
            );
            assert_eq!(printed, "dark blue 3000 opus\nBe brief.");
        }),
        ("resources", &|| {
            let limits = user.in_jail(
                "shop",
                "cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/cpu.max",
            );
            assert_eq!(limits, format!("{}\n50000 100000", 600 << 20));
            user.says(
                "shop",
                "lever run -- dd if=/dev/zero of=/dev/null bs=700M count=1",
                137,
            );
        }),
        ("workers", &|| {
            user.sh("shop", "lever worker start one");
            assert_has(
                &user.says("shop", "lever worker start two", 1),
                &["too-many-workers"],
            );
            assert_has(
                &user.in_jail("shop", "lever-manager agent start two 2>&1 || true"),
                &["too-many-workers"],
            );
            assert_eq!(
                in_worker(
                    "echo $ANTHROPIC_MODEL $COLOUR; test ! -e ~/.claude/CLAUDE.md; cat 7.js; touch /usr/x"
                ),
                "opus\n1 7"
            );
            user.sh(
                "shop",
                "lever worker suspend one; lever worker start two; lever worker stop two",
            );
            user.sh("shop", "lever worker stop one; lever worker start one");
            in_worker("test ! -e /usr/x; lever-manager msg send manager done");
            assert_has(
                &user.sh("shop", "lever msg list; lever logs two"),
                &["unread one: done", "hello from two"],
            );
            assert_has(&user.in_jail("shop", "lever-manager msg list"), &["done"]);
        }),
        (
            "setup runs once, and installs outlast a change of config",
            &|| {
                user.in_jail("shop", "touch /usr/kept");
                edit("  instructions_file: rules.md\n", "");
                assert_eq!(
                    user.in_jail(
                        "shop",
                        "test -e /usr/kept; test ! -e ~/.claude/CLAUDE.md; cat ~/setups"
                    ),
                    "dark blue"
                );
                edit("setup: echo", "setup: ls /absent; echo");
                assert_has(
                    &user.says("shop", "lever run -- true", 1),
                    &["`setup` failed", "/absent"],
                );
                edit("ls /absent; ", "");
            },
        ),
        ("a second repository of the same name", &|| {
            user.make_repository("other/shop", 1);
            let disk = || user.sh("", "du -sm . | cut -f1").parse::<u64>().unwrap();
            let before = disk();
            // With no sources, this host's apt names no mirror. So the preset comes from the image.
            let no_apt =
                r#"echo 'Dir::Etc::SourceList "-"; Dir::Etc::SourceParts "-";' >~/apt.conf"#;
            let run =
                format!("{no_apt}; APT_CONFIG=~/apt.conf lever run --accel tcg -- touch second");
            assert_has(&user.says("other/shop", &run, 0), &["The preset debian is"]);
            let added = disk() - before;
            println!("a second jail adds {added} MiB");
            assert!(added < 300);
            user.in_jail("shop", "test ! -e second; test -e src/2");
            assert_has(
                &user.sh("", "lever ls"),
                &["shop running", "shop-2 running"],
            );
        }),
        ("a lever.yaml in the repository is not obeyed", &|| {
            let planted = "echo 'name: planted' >lever.yaml; mkdir .lever-state";
            assert_has(
                &user.sh("other/shop", &format!("{planted}; lever status")),
                &["lever-shop-2"],
            );
        }),
    ]);
}
