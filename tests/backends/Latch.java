import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.leader.LeaderLatch;
import org.apache.curator.retry.RetryForever;

/** Curator's LeaderLatch on HOSTS and PATH. It answers each command on standard input. */
public class Latch {
    public static void main(String[] args) throws Exception {
        CuratorFramework client = CuratorFrameworkFactory.newClient(args[0], new RetryForever(100));
        client.start();
        LeaderLatch latch = null;
        for (java.util.Scanner in = new java.util.Scanner(System.in); in.hasNextLine(); ) {
            switch (in.nextLine()) {
                case "join":
                    latch = new LeaderLatch(client, args[1], "java");
                    latch.start();
                    System.out.println("ok");
                    break;
                case "leave":
                    latch.close();
                    System.out.println("ok");
                    break;
                case "leads":
                    System.out.println(latch.hasLeadership());
                    break;
                default:
                    System.out.println(latch.getLeader().getId());
            }
        }
    }
}
