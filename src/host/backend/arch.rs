//! Holds the settings that depend on the CPU architecture. A guest always has its host's
//! architecture.

pub struct Arch {
    /// Debian's name for the architecture.
    pub debian: &'static str,
    pub qemu: &'static str,
    /// QEMU's `-machine`.
    pub machine: &'static str,
    pub emulated_cpu: &'static str,
    /// QEMU's `-cpu` under KVM, without the extensions that would let the guest run VMs.
    pub kvm_cpu: &'static str,
    /// Kernel arguments that log to the first serial port, with no login prompt on that port.
    pub console: &'static str,
    /// Whether QEMU has the `vmgenid` device, which makes a restored guest reseed its random number
    /// generator immediately.
    pub has_vmgenid: bool,
    /// The QEMU properties of a CPU that let the guest run VMs.
    pub cpu_virt_flags: &'static [&'static str],
    /// The QEMU properties of `/machine` that let the guest run VMs.
    pub machine_virt_flags: &'static [&'static str],
}

const X86_64: Arch = Arch {
    debian: "amd64",
    qemu: "qemu-system-x86_64",
    machine: "q35,sata=off,smbus=off,usb=off",
    // Many container images assume x86-64-v2. Larger CPU models are slower to emulate.
    emulated_cpu: "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,svm=off",
    kvm_cpu: "host,vmx=off,svm=off",
    console: "console=ttyS0",
    has_vmgenid: true,
    cpu_virt_flags: &["vmx", "svm"],
    machine_virt_flags: &[],
};

const AARCH64: Arch = Arch {
    debian: "arm64",
    qemu: "qemu-system-aarch64",
    machine: "virt,gic-version=max",
    // Later models have pointer authentication, which is very slow to emulate.
    emulated_cpu: "cortex-a72",
    kvm_cpu: "host",
    console: "console=ttyAMA0 systemd.mask=serial-getty@ttyAMA0.service",
    has_vmgenid: false,
    cpu_virt_flags: &[],
    machine_virt_flags: &["virtualization"],
};

pub const HOST: Arch = if cfg!(target_arch = "aarch64") {
    AARCH64
} else {
    X86_64
};

pub fn require_supported() -> anyhow::Result<()> {
    anyhow::ensure!(
        cfg!(any(target_arch = "x86_64", target_arch = "aarch64")),
        "Lever needs an x86_64 or arm64 host, and this one is {}",
        std::env::consts::ARCH
    );
    Ok(())
}
