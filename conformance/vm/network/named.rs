//! Tests real clients in an agent's container of a closed jail, against mirrors on the far side.

use std::fs;
use std::time::Instant;

use super::{HERE, serve_mirrors};
use crate::seal;
use crate::support::{Instance, Workdir, assert_has, run_checks};

const CONFIG: &str = "name: shop
backend: qemu
tree: workspace
accel: tcg
egress: closed # the agent installs from the company's mirrors
allow_hosts: [npm, pypi, crates, debian, git.example]
manager: { image: localhost/kit, command: [sleep, '86400'] }
";
const CARGO_FETCH: &str = r#"printf '[package]\nname = "a"\n[lib]\npath = "a.rs"\n[dependencies]\nshop = "1"\n' >Cargo.toml
    cargo fetch"#;

#[test]
#[ignore = "boots a guest, and runs five package clients under emulation; run `make test-network`"]
fn real_clients_install_from_the_host_s_mirrors_in_a_closed_jail() {
    if !seal::enter() {
        return;
    }
    let Instance(workdir) = &mut Instance::emulated();
    let (_mirrors, payload) = serve_mirrors(workdir);
    point_the_host_s_clients_at_the_mirrors(workdir);
    fs::write(workdir.path("lever.yaml"), CONFIG).unwrap();

    let found = [
        "npm is npm.example:80, shop.example:80",
        "pypi is pip.example:80, shop.example:80",
        "crates is cargo.example:80, shop.example:80",
        "debian is apt.example:80",
    ];
    assert_has(&workdir.expect_exit("apply", 0), &found);
    let mut kit = assert_cmd::Command::new("sh");
    kit.arg(format!("{HERE}/kit.sh"))
        .arg(workdir.path("workspace/kit.tar"));
    kit.arg("with-cargo-and-apt").assert().success();
    workdir.in_guest("podman import --quiet /lever/kit.tar localhost/kit");
    workdir.expect_exit("up --no-attach", 0);

    let installs = |command: &str, file: &str| {
        let script = format!("{{ {command}; }} >&2; sha256sum <$(echo {file})");
        assert_eq!(in_agent(workdir, &script), format!("{payload}  -\n"));
    };
    let npm = "npm install --no-audit --no-update-notifier shop";
    let pip = "python3 -m pip install --disable-pip-version-check --target lib shop";
    let apt = "apt-get update; apt-get install --yes shop";
    run_checks(&[
        ("git", &|| {
            installs("git clone http://git.example/shop.git", "shop/payload")
        }),
        ("npm", &|| installs(npm, "node_modules/shop/payload")),
        ("pip", &|| installs(pip, "lib/shop/payload")),
        ("cargo", &|| {
            installs(CARGO_FETCH, "~/.cargo/registry/src/*/shop-1.0.0/payload")
        }),
        ("apt", &|| installs(apt, "/opt/payload")),
        ("a new host", &|| {
            a_host_is_refused_logged_and_then_allowed(workdir)
        }),
        ("a dropped packet", &|| {
            in_agent(workdir, "curl --max-time 2 203.0.113.9:81 || true");
            assert_has(
                &workdir.expect_exit("egress log", 0),
                &["guest-firewall 203.0.113.9:81"],
            );
        }),
    ]);
}

fn point_the_host_s_clients_at_the_mirrors(workdir: &mut Workdir) {
    let home = workdir.path("clients");
    fs::create_dir_all(home.join("lists/partial")).unwrap();
    let dir = home.display();
    let apt = format!(
        "Dir::Etc::SourceList \"{dir}/sources.list\"; Dir::Etc::SourceParts \"-\"; Dir::Etc::Parts \"-\";\n\
         Dir::State::Lists \"{dir}/lists\"; Dir::Cache \"{dir}\";\n"
    );
    for (name, text) in [
        ("npmrc", "registry=http://npm.example/npm/\n"),
        (
            "pip.conf",
            "[global]\nindex-url = http://pip.example/simple\n",
        ),
        (
            "config.toml",
            "[source]\ncrates-io.replace-with = 'own'\nown.registry = 'sparse+http://cargo.example/cargo/'\n",
        ),
        (
            "sources.list",
            "deb [trusted=yes] http://apt.example/apt stable main\n",
        ),
        ("apt.conf", &apt),
    ] {
        fs::write(home.join(name), text).unwrap();
    }
    let mut update = assert_cmd::Command::new("apt-get");
    update
        .arg("update")
        .env("APT_CONFIG", home.join("apt.conf"))
        .assert()
        .success();
    workdir.env.extend([
        ("NPM_CONFIG_USERCONFIG", home.join("npmrc")),
        ("PIP_CONFIG_FILE", home.join("pip.conf")),
        ("APT_CONFIG", home.join("apt.conf")),
        ("CARGO_HOME", home),
    ]);
}

fn a_host_is_refused_logged_and_then_allowed(workdir: &Workdir) {
    let fetch = || {
        let printed = in_agent(
            workdir,
            "curl -sS -w ' %{http_code} in %{time_total} s' new.example/package.json",
        );
        println!("{printed}");
        printed
    };
    assert_has(&fetch(), &["lever egress allow new.example", " 403 "]);
    let log = workdir.expect_exit("egress log --denied", 0);
    assert_has(&log, &["blocked not-listed new.example:80"]);
    workdir.expect_exit("egress allow new.example", 0);
    assert_has(&fetch(), &["shop", " 200 "]);
    workdir.expect_exit("egress remove new.example", 0);
    assert_has(&fetch(), &[" 403 "]);
    assert_eq!(
        fs::read_to_string(workdir.path("lever.yaml")).unwrap(),
        CONFIG
    );
}

fn in_agent(workdir: &Workdir, script: &str) -> String {
    let started = Instant::now();
    let mut exec = workdir.lever("exec --agent manager -- sh -ec");
    let ran = exec.arg(format!("cd /tmp; {script}")).assert().success();
    println!("{:.0?}: {script}", started.elapsed());
    String::from_utf8(ran.get_output().stdout.clone()).unwrap()
}
