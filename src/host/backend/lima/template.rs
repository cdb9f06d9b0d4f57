//! The machine that Lever asks Lima for.

use std::path::Path;

use serde_json::{Value, json};

use crate::host::backend::{Machine, image};

pub const VM_TYPE: &str = if cfg!(target_os = "macos") {
    "vz"
} else {
    "qemu"
};
pub const MOUNT_TYPE: &str = if cfg!(target_os = "macos") {
    "virtiofs"
} else {
    "9p"
};

/// With any cache, 9p writes whole pages back over what the host has written since.
pub const CACHE: &str = "none";

/// Lima's own user has sudo. It gets a uid that leaves the host's free for the run user.
pub const USER: &str = "lima";
const USER_ID: u32 = 59_999;

/// `own_image` is Lever's image and whether KVM will run it. Without one, Lima downloads Debian's.
pub fn render(machine: &Machine, own_image: Option<(&Path, bool)>) -> Value {
    let resources = machine.resources;
    let mut template = json!({
        "minimumLimaVersion": "2.0.0",
        "vmType": VM_TYPE,
        "cpus": resources.cpus,
        "memory": format!("{}MiB", resources.memory_mib),
        "disk": format!("{}MiB", resources.disk_mib.max(image::DISK_MIB)),
        "nestedVirtualization": resources.nested_virt,
        "user": {"name": USER, "uid": USER_ID, "home": format!("/home/{USER}"), "comment": "Lima", "shell": "/bin/sh"},
        "mountType": MOUNT_TYPE,
        "mounts": [{"location": machine.tree, "mountPoint": "/lever", "writable": true, "9p": {"cache": CACHE}}],
        // Without the `false`, listeners on the guest's loopback would still be forwarded.
        "portForwards": [{"guestIP": "0.0.0.0", "guestIPMustBeZero": false, "proto": "any", "ignore": true}],
        "containerd": {"system": false, "user": false},
        "propagateProxyEnv": false,
        "ssh": {"forwardAgent": false, "forwardX11": false, "forwardX11Trusted": false, "loadDotSSHPubKeys": false},
        "timezone": "",
    });
    match own_image {
        None => template["base"] = json!(["template:_images/debian-13"]),
        Some((dir, kvm)) => {
            // Lima keeps these arguments, and a lasting machine may later boot under KVM.
            let cmdline = image::kernel_args(kvm || !machine.boot.keeps_accel)
                + " ds=nocloud cc: {ssh_genkeytypes: [ed25519]} end_cc";
            template["firmware"] = json!({"legacyBIOS": true});
            template["images"] = json!([{
                "location": dir.join(image::DISK),
                "arch": "x86_64",
                "kernel": {"location": dir.join(image::KERNEL), "cmdline": cmdline},
                "initrd": {"location": dir.join(image::INITRD)},
            }]);
        }
    }
    template
}
