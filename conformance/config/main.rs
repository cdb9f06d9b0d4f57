//! `lever.yaml`, and the commands that check and write it.

mod accepted;
mod docs;
mod fixture;
mod init;
mod refused;
