//! From a folder of pictures to a data root.
