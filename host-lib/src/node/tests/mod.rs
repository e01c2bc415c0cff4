//! The engine's protocol under a seeded scheduler, and under loom.

mod calls;
mod collectives;
mod costs;
mod gates;
mod memory_order;
mod simulator;
