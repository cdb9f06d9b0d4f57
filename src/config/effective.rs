//! Converts a checked config back to JSON, with its defaults filled in.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::model::{Agent, AgentSettings, Tool, UncheckedConfig};
use super::paths::shown;
use super::units::{show_duration, show_mib};

/// Returns the config in the shape of `lever.yaml`. Loading the result gives the same config. A
/// secret appears only as the path of its file.
pub fn effective(config: &UncheckedConfig) -> Value {
    let UncheckedConfig {
        manager,
        broker,
        resources,
        root,
        ..
    } = config;
    let file = |path: &Option<PathBuf>| path.as_ref().map(|path| shown(path, root));
    let agent = |mut own: Value, agent: &Agent| {
        own["image"] = json!(agent.image);
        own["image_tar"] = json!(file(&agent.image_tar));
        own["command"] = json!(agent.command);
        let AgentSettings {
            env,
            setup,
            model,
            instructions_file,
            limits,
        } = &agent.settings;
        own["env"] = json!(env);
        own["setup"] = json!(setup);
        own["model"] = json!(model);
        own["instructions_file"] = json!(file(instructions_file));
        own["resources"] = json!({
            "memory": limits.memory_mib.map(show_mib),
            "cpu": limits.millicpus.map(|count| format!("{count}m")),
        });
        own["llm_auth"] = json!(broker.llm_auth);
        own["obtain"] = json!(agent.obtain);
        own["delegate"] = json!(agent.delegate);
        own
    };
    let of_manager = json!({
        "prompt_file": file(&manager.prompt_file),
        "credential_file": file(&manager.credential_file),
        "allow_ports": manager.allow_ports,
        "read_only": manager.read_only,
    });
    let workers = config.workers.iter();
    let workers = workers.map(|worker| {
        agent(
            json!({ "name": worker.agent.name, "dir": worker.dir }),
            &worker.agent,
        )
    });
    json!({
        "name": config.name,
        "backend": config.backend,
        "tree": shown(&config.tree, root),
        "tree_mode": config.tree_mode,
        "hide": config.live_tree().is_none().then_some(&config.hide),
        "egress": config.egress,
        "allow_hosts": config.allow_hosts,
        "deny_hosts": config.deny_hosts,
        "cpus": resources.cpus,
        "memory": show_mib(resources.memory_mib),
        "disk": show_mib(resources.disk_mib),
        "nested_virt": resources.nested_virt,
        "accel": resources.accel,
        "manager": agent(of_manager, &manager.agent),
        "workers": workers.collect::<Vec<_>>(),
        "broker": {
            "llm_auth": broker.llm_auth,
            "api_key_file": file(&broker.api_key_file),
            "llm_upstream": broker.llm_upstream,
            "jail_port": broker.jail_port,
            "admin_port": broker.admin_port,
            "grant_ttl": show_duration(broker.grant_ttl),
            "ticket_ttl": show_duration(broker.ticket_ttl),
            "manager_identity": manager.agent.name,
            "max_running_workers": broker.max_running_workers.unwrap_or(0),
            "messaging": { "worker_to_worker": broker.worker_to_worker },
            "tools": broker.tools.iter().map(|one| tool(one, root)).collect::<Vec<_>>(),
        },
        "security": config.security,
    })
}

fn tool(tool: &Tool, root: &Path) -> Value {
    let mut command = tool.command.clone();
    if let Some(program) = command
        .first_mut()
        .filter(|program| Path::new(program).starts_with(root))
    {
        *program = format!("./{}", shown(Path::new(program), root));
    }
    let (host, port, path) = (&tool.backend.host, tool.backend.port, &tool.backend.path);
    let path = if path == "/" { "" } else { path };
    json!({
        "name": tool.name,
        "command": command,
        "external": tool.external,
        "gate": tool.gate,
        "backend": if host.contains(':') { format!("[{host}]:{port}{path}") } else { format!("{host}:{port}{path}") },
        "allow_non_loopback": !super::tools::is_loopback(host),
        "operations": tool.operations,
        "allowed_values": tool.allowed_values,
    })
}
