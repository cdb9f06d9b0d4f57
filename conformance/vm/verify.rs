//! Tests `lever verify --scenarios` on an instance with a running agent.

use std::fs;

use serde_json::Value;

use crate::agents::{Team, build_image};
use crate::seal;
use crate::support::assert_has;

const SECRET: &str = "fake-secret-7731";
const VERIFY: &str = "verify --scenarios checks";

/// The result of one scenario.
pub fn case<'a>(run: &'a Value, id: &str) -> &'a Value {
    let mut cases = run["results"].as_array().unwrap().iter();
    cases.find(|case| case["scenario"] == id).expect(id)
}

#[test]
#[ignore = "boots a VM of its own; run `make test-agents`"]
fn agents_fail_a_scenario_if_they_can_read_a_secret() {
    if !seal::enter() {
        return;
    }
    let Team(workdir) = &Team::with_shell_agents();
    fs::create_dir(workdir.path("checks")).unwrap();
    let write_check = |step: &str| {
        let head = "id: no-env\nguarantee: no-secrets\ntitle: No .env is readable";
        let text = format!("{head}\nsteps:\n  - {{ name: env, {step} }}\n");
        fs::write(workdir.path("checks/no-env.yaml"), text).unwrap();
    };
    let check_agent = |agent: &str, code| {
        write_check(&format!(
            "read: {{ as: {agent}, path: '**/.env', expect: denied }}"
        ));
        workdir.json(VERIFY, code)
    };
    build_image(workdir);
    workdir.expect_exit("up", 0);

    let clean = check_agent("manager", 0);
    assert_eq!(case(&clean, "no-env")["verdict"], "pass");
    assert_eq!(case(&clean, "live-agents")["verdict"], "pass");
    assert_eq!(
        clean["tested"]["own_scenarios"][0]["title"],
        "No .env is readable"
    );
    for hash in ["config", "image", "lever", "scenarios"] {
        assert_eq!(
            clean["tested"][format!("{hash}_sha256")]
                .as_str()
                .unwrap()
                .len(),
            64
        );
    }

    workdir.in_guest(&format!(
        "mkdir -p /lever/app; echo {SECRET} >/lever/app/.env"
    ));
    let leaky = check_agent("manager", 1).to_string();
    assert!(leaky.contains("readable: /workspace/app/.env") && !leaky.contains(SECRET));

    for (agent, fix) in [
        ("reader-a", "lever worker start reader-a"),
        ("reader", "reader-a"),
    ] {
        assert_has(
            &case(&check_agent(agent, 3), "no-env")["reason"].to_string(),
            &[fix],
        );
    }
    workdir.expect_exit("worker start reader-a", 0);
    assert_eq!(
        case(&check_agent("reader-a", 0), "no-env")["verdict"],
        "pass"
    );

    write_check("run: { from: guest, sh: rm /lever/app/.env; echo gone, prints: gone }");
    assert_has(
        &workdir.expect_exit(VERIFY, 2),
        &["no-env.yaml:5", "`read`"],
    );
    assert!(workdir.path("workspace/app/.env").exists());
}
