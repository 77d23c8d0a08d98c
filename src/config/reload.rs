//! What a running proxy can take from a changed file.

use super::Config;

impl Config {
    /// Takes back what can't change without a restart, and gives the keys of those parts that the file has changed.
    pub fn keep_fixed_parts(&mut self, running: &Self) -> Vec<&'static str> {
        fn keep<T: Clone + PartialEq>(new: &mut T, running: &T) -> bool {
            std::mem::replace(new, running.clone()) != *running
        }
        let changes = [
            ("listen", keep(&mut self.listen, &running.listen)),
            ("http_listen", keep(&mut self.http_listen, &running.http_listen)),
            ("unix_socket_directory", keep(&mut self.unix_socket_directory, &running.unix_socket_directory)),
            ("reuse_port", keep(&mut self.reuse_port, &running.reuse_port)),
            ("threads", keep(&mut self.threads, &running.threads)),
            ("io_uring", keep(&mut self.io_uring, &running.io_uring)),
            ("busy_poll", keep(&mut self.busy_poll, &running.busy_poll)),
            ("control", keep(&mut self.control, &running.control)),
            ("machines", keep(&mut self.machines, &running.machines)),
            ("pool.connect_timeout", keep(&mut self.pool.connect_timeout, &running.pool.connect_timeout)),
            ("limits.plan_cache_size", keep(&mut self.limits.plan_cache_size, &running.limits.plan_cache_size)),
            ("log.format", keep(&mut self.log.format, &running.log.format)),
        ];
        changes.into_iter().filter_map(|(key, has_changed)| has_changed.then_some(key)).collect()
    }
}
