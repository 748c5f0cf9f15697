//! Metrics and Hint-AUC.
