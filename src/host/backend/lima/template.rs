//! Renders the Lima template for a machine.

use std::path::Path;

use serde_json::{Value, json};

use crate::host::backend::image::KernelHost;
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

/// The 9p cache mode. With any cache, 9p writes back whole pages, which overwrites newer edits on
/// the host.
pub const CACHE: &str = "none";

/// Lima's own user, who has sudo. This user gets a high uid, so that the run user can take the host
/// user's uid.
pub const USER: &str = "lima";
const USER_ID: u32 = 59_999;

/// `own_image` is the directory of Lever's image, and whether KVM will run the machine. If it is
/// `None`, Lima downloads Debian's image.
pub fn render(machine: &Machine, own_image: Option<(&Path, bool)>) -> Value {
    let resources = machine.resources;
    let mount = |tree| json!({"location": tree, "mountPoint": "/lever", "writable": true, "9p": {"cache": CACHE}});
    let mut template = json!({
        "minimumLimaVersion": "2.0.0",
        "vmType": VM_TYPE,
        "cpus": resources.cpus,
        "memory": format!("{}MiB", resources.memory_mib),
        "disk": format!("{}MiB", resources.disk_mib.max(image::DISK_MIB)),
        "nestedVirtualization": resources.nested_virt,
        "user": {"name": USER, "uid": USER_ID, "home": format!("/home/{USER}"), "comment": "Lima", "shell": "/bin/sh"},
        "mountType": MOUNT_TYPE,
        "mounts": Vec::from_iter(machine.tree.iter().map(mount)),
        // Without `guestIPMustBeZero: false`, Lima would still forward ports on the guest's
        // loopback.
        "portForwards": [{"guestIP": "0.0.0.0", "guestIPMustBeZero": false, "proto": "any", "ignore": true}],
        "containerd": {"system": false, "user": false},
        "propagateProxyEnv": false,
        "ssh": {"forwardAgent": false, "forwardX11": false, "forwardX11Trusted": false, "loadDotSSHPubKeys": false},
        "timezone": "",
    });
    match own_image {
        None => template["base"] = json!(["template:_images/debian-13"]),
        Some((dir, kvm)) => {
            // Lima stores these arguments, and a machine that is emulated now may boot under KVM
            // later.
            let host = if kvm || !machine.boot.is_temporary {
                KernelHost::Hypervisor
            } else {
                KernelHost::TemporaryEmulator
            };
            let cmdline =
                image::kernel_args(host) + " ds=nocloud cc: {ssh_genkeytypes: [ed25519]} end_cc";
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
