import java.io.BufferedReader;
import java.io.InputStreamReader;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.leader.LeaderLatch;
import org.apache.curator.framework.recipes.leader.LeaderLatchListener;
import org.apache.curator.retry.RetryForever;

/** Curator's LeaderLatch, as in ours.py. */
public class Latch {
    public static void main(String[] args) throws Exception {
        int ttl = (int) (Double.parseDouble(args[2]) * 1000);
        CuratorFramework client =
                CuratorFrameworkFactory.newClient(args[0], ttl, ttl, new RetryForever(100));
        client.start();
        String path = "/" + args[1] + "/elections/e";
        LeaderLatch latch = stand(client, path);
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = input.readLine()) != null; ) {
            if (line.equals("resign")) {
                latch.close();
                latch = stand(client, path);
            } else {
                System.out.println(latch.hasLeadership() ? "yes" : "no");
            }
        }
        System.exit(0);
    }

    static LeaderLatch stand(CuratorFramework client, String path) throws Exception {
        LeaderLatch latch = new LeaderLatch(client, path);
        latch.addListener(new LeaderLatchListener() {
            public void isLeader() {
                System.out.println("lead");
            }

            public void notLeader() {}
        });
        latch.start();
        return latch;
    }
}
