//! Hashes and random identifiers.

/// Returns the SHA-256 hash of `bytes`, in hex.
pub fn digest(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}

/// Returns `N` bytes from the system's secure random source, in hex.
pub fn random_hex<const N: usize>() -> String {
    let random = ring::rand::generate::<[u8; 32]>(&ring::rand::SystemRandom::new());
    const { assert!(N <= 32) };
    hex::encode(&random.expect("the system has a random source").expose()[..N])
}
