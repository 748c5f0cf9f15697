//! The U-Net and the bridge.
