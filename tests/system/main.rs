//! Whole-system tests, in one binary so that it links once.

mod accounts;
mod aggregator;
mod arm_dpu;
mod bad_input;
mod bounds;
mod c_api;
mod cards;
mod collectives;
mod command_line;
mod compression;
mod deaths;
mod devices;
mod disagreement;
mod encryption;
mod faults;
mod frozen;
mod hostile;
mod hostless;
mod memory;
mod node_engine;
mod operator;
mod progress;
#[cfg(feature = "verbs")]
mod rdma;
#[cfg(feature = "verbs")]
mod rdma_cards;
mod reductions;
mod requests;
mod scale;
mod shape;
mod shrink;
mod stored;
mod teams;
mod tenants;
mod upgrade;
mod why;
mod wire;
